"""A hybrid's batch before its first try. `make check-gpu` holds it to vLLM's own cache."""

from types import SimpleNamespace

import pytest

from podllm.config import Config
from podllm.engine.options import EngineOptions

pytestmark = pytest.mark.engine

# A short sequence takes 208 MB: 48 states of 3.2 MB, and a block of 54 MB for attention.
QWEN35_27B = {
    "num_hidden_layers": 64,
    "full_attention_interval": 4,
    "mamba_ssm_dtype": "float32",
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}


@pytest.mark.parametrize(
    ("given", "batch"),
    [
        ({}, 67),
        ({"gpu_memory_utilization": 0.8}, 39),
        ({"gpu_memory_utilization": 0.6}, 16),
        ({"max_num_seqs": 200}, 200),
        ({"max_num_active_seqs": 200}, None),
        ({"max_num_batched_tokens": 32}, None),
        ({"quantization": "fp8"}, None),
        ({"tensor_parallel_size": 4}, None),
    ],
)
def test_an_unset_batch_is_lowered_where_its_state_would_not_fit(monkeypatch, given, batch):
    from vllm import AsyncEngineArgs

    from podllm.engine.start.device import Device
    from podllm.engine.start.options import footprint

    monkeypatch.setattr(footprint, "read_device", lambda: Device(memory=48e9))
    text = SimpleNamespace(to_dict=lambda: QWEN35_27B)
    model = SimpleNamespace(is_hybrid=True, hf_text_config=text, dtype=SimpleNamespace(itemsize=2))
    args, config = SimpleNamespace(**vars(AsyncEngineArgs()) | given), Config({})
    engine = EngineOptions(args, config.settings, config.findings, given)
    footprint.fit_batch_to_state(engine, model, 29e9)
    assert args.max_num_seqs == batch
