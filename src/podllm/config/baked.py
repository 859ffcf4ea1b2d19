"""The record that `podllm download --bake` leaves in an image, beside the weights."""

import json
from collections.abc import Iterable
from pathlib import Path

from podllm.config.aliases import variables
from podllm.config.findings import Findings
from podllm.config.raw import Origin, RawSetting
from podllm.fields.values import read_path

DEFAULT_PATH = "/opt/podllm/baked"
"""Outside /runpod-volume, where a mounted volume would hide it."""

RECORDED = (
    *("model", "revision", "tokenizer", "tokenizer_revision", "hf_config_path", "lora_modules"),
    *("speculative_config", "spec_method", "spec_model", "spec_tokens", "load_format"),
    *("ignore_patterns", "quantization", "trust_remote_code"),
)
_RECORD = "settings.json"


def record(folder: Path, entries: Iterable[RawSetting]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    texts = {given.name: given.text for given in entries}
    (folder / _RECORD).write_text(json.dumps(texts, indent=2))


def defaults(folder: str | None, model: str | None, findings: Findings) -> list[RawSetting]:
    """The baked settings, unless another model is asked for: they would not fit it."""
    path = read_path(folder or DEFAULT_PATH) / _RECORD
    try:
        texts = json.loads(path.read_bytes())
        baked_model = texts["model"]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, ValueError, LookupError, TypeError) as error:
        findings.error(
            f"{path}, the baked model's record, cannot be read ({type(error).__name__}). "
            "Make it readable, or delete it and bake the model again."
        )
        return []
    if model and model.lower() != baked_model.lower():
        return []
    return [
        RawSetting(name, text, f"the image's {variables(name)[0]}", Origin.CALLER)
        for name, text in texts.items()
    ]
