"""What a start puts off must be absent at first, and work when it is needed."""

import pytest

from tests.support.process import Process

PROGRAM = """
import sys
from podllm.config import Config
from podllm.engine.patches.imports import import_compiler
from podllm.engine.start.report import make_report

assert make_report(Config({"MODEL_NAME": "/no/model"}))["errors"]  # It imports as a start does.
import podllm.engine.start.load
import vllm.v1.worker.cpu_worker
from vllm.ray.lazy_utils import is_in_ray_actor

assert not is_in_ray_actor()
put_off = {"scipy.signal", "scipy.optimize", "ray", "boto3", "grpc", "torch._inductor.lowering"}
assert not put_off & sys.modules.keys(), put_off & sys.modules.keys()

import numpy, torch, transformers
from importlib import metadata
from transformers.utils import import_utils
from vllm.multimodal.audio import resample_audio_scipy
from vllm.tracing import otel
from vllm.v1.executor import ray_utils

assert len(resample_audio_scipy(numpy.zeros(800), orig_sr=8000, target_sr=16000)) == 1600
assert ray_utils.ray.is_initialized() is False
assert otel.OTLPHttpExporter.export
assert transformers.Qwen3Config().model_type == "qwen3"
assert metadata.packages_distributions()["torch"] == ["torch"]
assert import_utils.create_import_structure_from_path.__wrapped__

settings = torch.compile(lambda: 1, options={"max_autotune": True}).get_compiler_config()
import_compiler()
from torch._inductor import compile_fx, graph, lowering
assert settings["max_autotune"] and settings.keys() == compile_fx.get_patched_config_dict({}).keys()
assert "vllm::any" in lowering.FALLBACK_ALLOW_LIST and "vllm::any" in graph.FALLBACK_ALLOW_LIST
"""


@pytest.mark.engine
@pytest.mark.long
def test_what_this_model_does_not_need_is_imported_only_when_it_is_used():
    with Process("-c", PROGRAM, TORCHDYNAMO_DISABLE=0) as program:
        assert program.wait() == 0, program.log
