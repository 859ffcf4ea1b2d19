"""Downloads a model from HF_ENDPOINT into an empty cache, as podllm or as the hub's client."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from pathlib import Path

from huggingface_hub import hf_hub_download, model_info

from benchmarks.conditions import Conditions
from benchmarks.contenders.program import as_program
from benchmarks.loads import Figures
from podllm.config import Findings
from podllm.models.download import Download
from podllm.models.locate import CacheDirs
from podllm.models.refs import ModelRef, Role

_FILES_AT_ONCE = 8  # As in `hf download`.


def with_podllm(model: str, cache: Path) -> None:
    with Download([ModelRef(Role.MODEL, model, "MODEL_NAME")], CacheDirs([cache], [cache])) as job:
        job.found(findings := Findings())
        findings.raise_errors()
        job.wait(lambda _done, _total: None)


def with_hub_client(model: str, cache: Path) -> None:
    info = model_info(model)
    fetch = partial(hf_hub_download, model, revision=info.sha, cache_dir=cache)
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        list(pool.map(fetch, [file.rfilename for file in info.siblings or []]))


def measure(conditions: Conditions, who: str) -> Figures:
    import_module("podllm.models.transfer")  # With the hub's client, which both sides use.
    with tempfile.TemporaryDirectory() as cache:
        began = time.monotonic()
        (with_podllm if who == "podllm" else with_hub_client)(conditions.model, Path(cache))
        seconds = time.monotonic() - began
        weights = Path(cache).glob("*/snapshots/*/*.safetensors")
        return {"seconds": seconds, "bytes": sum(file.stat().st_size for file in weights)}


if __name__ == "__main__":
    as_program(measure)
