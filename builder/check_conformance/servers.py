"""The two servers, with the same model and options."""

import json
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import snapshot_download

from tests.support.models import SMOL, fast_dtype
from tests.support.ports import reserved_port
from tests.support.process import Process
from tests.support.servers import layout_flags, serve

_VARIABLES = {"VLLM_CPU_KVCACHE_SPACE": 2, "TORCHDYNAMO_DISABLE": 1}
_NAMES_IN_TESTS = ("claude-3-7-sonnet-latest", "zephyr-lora", "HuggingFaceH4/zephyr-7b-beta")
_SHOW_TOOLS = "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"


def make_model(folder: Path) -> Path:
    """SmolLM2, with a place for tools in its template: podllm would refuse them otherwise."""
    folder.mkdir()
    for file in Path(snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors"])).iterdir():
        if file.name == "tokenizer_config.json":
            config = json.loads(file.read_text())
            config["chat_template"] = _SHOW_TOOLS + config["chat_template"]
            (folder / file.name).write_text(json.dumps(config))
        elif file.is_file():
            (folder / file.name).symlink_to(file.resolve())
    return folder


def _options(model: Path) -> list[str]:
    return [
        *("--model", str(model), "--served-model-name", str(model), *_NAMES_IN_TESTS),
        *("--dtype", fast_dtype(), "--max-model-len", "8192", "--enforce-eager"),
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
        "--enable-tokenizer-info-endpoint",
        # Many tests set no length, and this model rambles.
        *("--override-generation-config", '{"max_new_tokens": 128}'),
    ]


@contextmanager
def vllm_server(model: Path) -> Iterator[str]:
    with reserved_port() as port:
        command = ["-m", "vllm.entrypoints.openai.api_server", *_options(model), *layout_flags()]
        with Process(*command, "--host", "127.0.0.1", "--port", port, **_VARIABLES) as server:
            server.wait_for("Application startup complete")
            yield f"http://127.0.0.1:{port}"


@contextmanager
def podllm_server(model: Path) -> Iterator[str]:
    with serve(VLLM_EXTRA_ARGS=shlex.join(_options(model)), **_VARIABLES) as server:
        yield server.url
