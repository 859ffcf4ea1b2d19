import json
import re
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from podllm.models.shape import Shape
from tests.support import model_configs as configs
from tests.support import public_shapes as public
from tests.support.models import SMOL

MISTRAL_PARAMS = {"dim": 4096, "n_layers": 32, "n_heads": 32, "n_kv_heads": 8, "head_dim": 128}
GEMMA4 = {
    "model_type": "gemma4_text",
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "sliding_window": 512,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "num_kv_shared_layers": 2,
}
# For 8,192 tokens: layers, in whole groups, x tokens kept x KV heads x values in a head.
KEPT = {
    "grouped": (configs.LLAMA_8B, 32 * 8192 * 8 * 256),
    "multi-head": (configs.GPT2, 12 * 8192 * 12 * 128),
    "multi-query": (configs.FALCON_7B, 32 * 8192 * 1 * 128),
    "latent": (configs.DEEPSEEK_V3, 61 * 8192 * 576),
    "experts": (configs.QWEN3_MOE, 48 * 8192 * 4 * 256),
    "window": (configs.MISTRAL_7B, 32 * 4096 * 8 * 256),
    "window turned off": (configs.QWEN2_7B, 28 * 8192 * 4 * 256),
    "late windows": (
        configs.QWEN2_7B | {"use_sliding_window": True},
        (21 * 8192 + 7 * 4096) * 4 * 256,
    ),
    "every other window": (configs.GEMMA2_9B, 21 * (8192 + 4096) * 8 * 512),
    "nested, with defaults": (configs.GEMMA3_4B, (5 * 8192 + 30 * 1024) * 4 * 512),
    "shared and uneven": (GEMMA4, 2 * 512 * 4 * 512 + 2 * 8192 * 2 * 1024),
    "hybrid": (configs.QWEN3_NEXT, 12 * (15 + 3 * 3) * 576 * 2 * 512),  # In blocks of 576.
    "encoder": (configs.BERT, 0),
}


@pytest.mark.parametrize("kind", KEPT)
def test_the_cache_of_each_kind_of_attention(kind):
    config, values = KEPT[kind]
    assert Shape.read(config).cache_bytes(8192) == 2 * values


PLANNED = [json.loads(line) for line in public.RECORD.read_text().splitlines()]


def test_vllms_plan_is_on_record_for_every_public_shape():
    assert {row["model"] for row in PLANNED} == public.SHAPES.keys()


@pytest.mark.parametrize("row", PLANNED, ids=lambda row: f"{row['model']} on {row['gpus']}")
def test_a_public_model_takes_the_cache_that_vllm_plans(row):
    shape, split = Shape.read(public.SHAPES[row["model"]]), row["gpus"]
    sizes = [
        shape.cache_bytes(context, split=split, in_flight=2 * public.BATCH_TOKENS)
        for context in public.CONTEXTS
    ]
    assert (sizes, shape.unknown) == (pytest.approx(row["sequences"], rel=0.03), ())
    if shape.recurrent_layers:
        assert shape.block(split)[1] == row["block"]


def test_a_model_without_attention_keeps_a_state_whatever_the_length():
    mamba = {"model_type": "mamba2", "num_hidden_layers": 64, "hidden_size": 4096, "expand": 2}
    shape = Shape.read(mamba | {"state_size": 128, "n_groups": 8, "conv_kernel": 4})
    state = 2 * (8192 * 128 + 3 * (8192 + 2 * 8 * 128))
    assert shape.cache_bytes(1) == shape.cache_bytes(100_000) == 3 * 64 * state


def test_the_states_dtype_is_the_models_unless_it_is_set():
    wide = Shape.read(public.QWEN35_27B).state_bytes
    narrow = Shape.read(public.QWEN35_27B, state_dtype="bfloat16").state_bytes
    assert wide - narrow == 48 * 128 * 128 * 2


@pytest.mark.parametrize(
    ("description", "unknown"),
    [
        ({"layer_types": ["folded_attention"] * 32}, "'folded_attention' in layer_types"),
        ({"swa_layer_ids": [1, 2, 3]}, "swa_layer_ids"),
        ({"mixer_pattern": "AB" * 16}, "mixer_pattern"),
    ],
)
def test_layers_of_an_unknown_kind_are_named_and_count_in_full(description, unknown):
    shape = Shape.read(configs.MISTRAL_7B | description)
    assert (shape.unknown, shape.layers) == ((unknown,), Shape.read(configs.LLAMA_8B).layers)


def test_mistrals_own_format_reads_alike():
    assert Shape.read(MISTRAL_PARAMS).layers == Shape.read(configs.LLAMA_8B).layers


def test_a_split_divides_heads_and_copies_what_it_cannot_divide():
    grouped, latent = Shape.read(configs.QWEN3_MOE), Shape.read(configs.DEEPSEEK_V3)
    whole = grouped.cache_bytes(1)
    assert [whole / grouped.cache_bytes(1, split=split) for split in (2, 4, 8)] == [2, 4, 4]
    assert latent.cache_bytes(1, split=8) == latent.cache_bytes(1)


@pytest.mark.parametrize(
    ("rope", "longest"),
    [
        ({"rope_type": "llama3", "factor": 8, "original_max_position_embeddings": 8192}, 32_768),
        ({"type": "yarn", "factor": 4, "original_max_position_embeddings": 32_768}, 131_072),
        ({"type": "yarn", "factor": 8, "original_max_position_embeddings": 4096}, 32_768),
    ],
)
def test_rope_scaling_lengthens_the_context_once(rope, longest):
    assert Shape.read(configs.QWEN2_7B | {"rope_scaling": rope}).longest_context == longest


@pytest.mark.parametrize(
    "config",
    [{}, {"n_layer": 2}, configs.GPT2 | {"layer_types": 3}, configs.GPT2 | {"n_head": "2"}],
)
def test_what_cannot_be_read_is_no_guess(config):
    with pytest.raises(ValueError, match=r"it gives no|unknown way"):
        Shape.read(config)


@pytest.mark.engine
@pytest.mark.parametrize("kind", KEPT)
def test_it_reads_the_same_once_transformers_has_filled_in_the_defaults(kind):
    """`podllm plan` reads the file, and `podllm check` what Transformers made of it."""
    from transformers import AutoConfig

    config, values = KEPT[kind]
    assert Shape.read(AutoConfig.for_model(**config).to_dict()).cache_bytes(8192) == 2 * values


@pytest.mark.engine
def test_it_gives_the_cache_size_that_vllm_reports(smol_server):
    shape = Shape.read(json.loads(Path(hf_hub_download(SMOL, "config.json")).read_text()), width=4)
    reported = int(re.search(r"KV cache size: ([\d,]+)", smol_server.log)[1].replace(",", ""))
    estimated = 2 * 2**30 // shape.cache_bytes(1)  # The CPU's 2 GiB, in float32.
    assert 0 <= estimated - reported < 256  # vLLM keeps whole blocks.
