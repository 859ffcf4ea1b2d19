"""What an unset STARTUP_PROFILE chooses. `make check-gpu` has vLLM act on each choice."""

from argparse import Namespace
from types import SimpleNamespace

import pytest

from podllm.config import Config
from podllm.engine.options import EngineOptions

pytestmark = pytest.mark.engine

QUEUE = {"RUNPOD_WEBHOOK_GET_JOB": "unused"}
VOLUME = {"MODEL_BASE_PATH": "/dev/shm/models"}  # Linux has a writable mount there.
COMPILED, EAGER, GRAPHS = set(), {"enforce_eager"}, {"compilation_config"}


@pytest.fixture
def choose(monkeypatch):
    """The options that are set for a dense 16 GB model on a 48 GB card, or as `changes` say."""
    from podllm.engine.start.device import Device
    from podllm.engine.start.options import startup_profile

    def run(variables, **changes):
        facts = {"weights_bytes": 16e9, "runner_type": "generate", "tensor_parallel_size": 1}
        facts |= dict.fromkeys(["is_moe", "is_hybrid", "is_attention_free", "enable_lora"])
        facts |= dict.fromkeys(["speculative_config", "enforce_eager", "is_mig_slice", "hopper"])
        facts = Namespace(**facts | {"memory": 48e9} | changes)
        gpu = SimpleNamespace(is_cuda=lambda: True, has_device_capability=lambda _: facts.hopper)
        monkeypatch.setattr(startup_profile, "platforms", SimpleNamespace(current_platform=gpu))
        device = Device(facts.is_mig_slice, facts.memory)
        monkeypatch.setattr(startup_profile, "read_device", lambda: device)
        config = Config(variables)
        given = {entry.name: entry for entry in config.entries}
        engine = EngineOptions(facts, config.settings, config.findings, given)
        startup_profile.apply_profile(engine, facts, facts, config.environ)
        return engine.automatic

    return run


@pytest.mark.parametrize(
    ("variables", "changes", "chosen"),
    [
        ({}, {}, COMPILED),
        (QUEUE | VOLUME, {}, COMPILED),
        (QUEUE | {"PODLLM_ALWAYS_ON": "true"}, {}, COMPILED),
        (QUEUE, {}, EAGER),
        ({"LOAD_BALANCER": "true"}, {}, EAGER),
        (QUEUE | {"BASE_PATH": "/runpod-volume"}, {}, EAGER),  # Nothing is mounted there.
        (QUEUE | {"BASE_PATH": "/models"}, {}, EAGER),
        (QUEUE, {"weights_bytes": 1e9, "runner_type": "pooling"}, EAGER),
        (QUEUE, {"weights_bytes": 5e9}, GRAPHS),
        (QUEUE, {"is_moe": True}, GRAPHS),
        (QUEUE, {"is_hybrid": True}, GRAPHS),
        (QUEUE, {"enable_lora": True}, GRAPHS),
        (QUEUE, {"tensor_parallel_size": 2}, GRAPHS),
        (QUEUE, {"memory": 80e9}, GRAPHS),
        (QUEUE, {"hopper": True}, GRAPHS),
        (QUEUE | VOLUME, {"is_mig_slice": True, "is_moe": True}, EAGER),
        (QUEUE | {"ENFORCE_EAGER": "false"}, {}, GRAPHS),
        (QUEUE | {"ENFORCE_EAGER": "true"}, {"enforce_eager": True, "is_moe": True}, set()),
        (QUEUE | {"COMPILATION_CONFIG": "{}"}, {"is_mig_slice": True}, COMPILED),
        (QUEUE | {"STARTUP_PROFILE": "balanced"}, {"is_mig_slice": True}, COMPILED),
    ],
)
def test_a_model_is_compiled_only_where_that_pays(choose, variables, changes, chosen):
    assert choose(variables, **changes) == chosen
