"""The shapes of current public models, as far as vLLM needs them to build their layers."""

from pathlib import Path

from tests.support import model_configs as configs
from tests.support.model_configs import config

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

_QWEN35 = configs.DELTA_NET | {"head_dim": 256, "full_attention_interval": 4}
_QWEN35 |= {"mamba_ssm_dtype": "float32"}
_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
_INDEXER = {"index_topk": 2048, "index_head_dim": 128}
_EXPERTS = {"n_routed_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}
_MAMBA = {"mamba_d_conv": 4, "mamba_expand": 2, "mamba_n_groups": 1}
_NEMOTRON = {"mamba_num_heads": 64, "mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8}
_NEMOTRON |= {"conv_kernel": 4, "head_dim": 128}
_KIMI_FULL = [4, 8, 12, 16, 20, 24, 27]

QWEN35_27B = config("qwen3_5_text", "Qwen3_5", 64, 5120, 24, 4, 17408, 262_144, **_QWEN35)
QWEN35_27B |= {"linear_num_value_heads": 48, "layer_types": [LINEAR, LINEAR, LINEAR, FULL] * 16}
DEEPSEEK_V32 = configs.DEEPSEEK_V3 | _INDEXER | {"index_n_heads": 64, "q_lora_rank": 1536}
DEEPSEEK_V32 |= {"model_type": "deepseek_v32", "architectures": ["DeepseekV32ForCausalLM"]}
DEEPSEEK_V4 = config("deepseek_v4", "DeepseekV4", 43, 4096, 64, 1, 2048, 1_048_576, head_dim=512)
DEEPSEEK_V4 |= _INDEXER | {"index_topk": 512, "qk_rope_head_dim": 64, "sliding_window": 128}
DEEPSEEK_V4 |= {"compress_ratios": [0, 0, *[4, 128] * 20, 4, 0], "expert_dtype": "fp8"}
DEEPSEEK_V4["quantization_config"] = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "scale_fmt": "ue8m0",
    "weight_block_size": [128, 128],
}
MIMO_V2 = config("mimo_v2_flash", "MiMoV2Flash", 48, 4096, 64, 4, 16384, 262_144, **_EXPERTS) | {
    "hybrid_layer_pattern": [0, 1, 1, 1, 1, 0, *[1, 1, 1, 1, 1, 0] * 7],
    "moe_layer_freq": [0, *[1] * 47],
    "head_dim": 192,
    "v_head_dim": 128,
    "sliding_window": 128,
    "sliding_window_size": 128,
    "swa_num_attention_heads": 64,
    "swa_num_key_value_heads": 8,
    "swa_head_dim": 192,
    "swa_v_head_dim": 128,
    "layernorm_epsilon": 1e-5,
    "attention_bias": False,
}


def nas_blocks(groups):
    """Nemotron's `block_configs`, from each layer's heads to a KV head. None has no attention."""
    attentions = [{"n_heads_in_group": group, "no_op": not group} for group in groups]
    return [{"attention": one, "ffn": {"ffn_mult": 2.0, "no_op": False}} for one in attentions]


SHAPES = {
    "Llama-3.1-8B": configs.LLAMA_8B,
    "Llama-4-Scout": config("llama4_text", "Llama4", 48, 5120, 40, 8, 8192, 262_144, head_dim=128)
    | {"attention_chunk_size": 8192, "no_rope_layers": [1, 1, 1, 0] * 12},
    "Mistral-7B-v0.1": configs.MISTRAL_7B,
    "Qwen3-8B": config("qwen3", "Qwen3", 36, 4096, 32, 8, 12288, 40_960, head_dim=128),
    "Qwen3-30B-A3B": configs.QWEN3_MOE,
    "Qwen3-Next-80B-A3B": configs.QWEN3_NEXT,
    "Qwen3.5-27B": QWEN35_27B,
    "Qwen3.5-35B-A3B": config("qwen3_5_moe_text", "Qwen3_5Moe", 40, 2048, 16, 2, 512, 262_144)
    | _QWEN35,
    "gemma-3-27b": config("gemma3_text", "Gemma3", 62, 5376, 32, 16, 21504, 131_072, head_dim=128)
    | {"sliding_window": 1024},
    "gemma-4-31B": config("gemma4_text", "Gemma4", 60, 5376, 32, 16, 21504, 262_144, head_dim=256)
    | {"global_head_dim": 512, "num_global_key_value_heads": 4, "attention_k_eq_v": True}
    | {"sliding_window": 1024, "layer_types": [*[SLIDING] * 5, FULL] * 10},
    "gemma-4-E4B": config("gemma4_text", "Gemma4", 42, 2560, 8, 2, 10240, 131_072, head_dim=256)
    | {"global_head_dim": 512, "num_kv_shared_layers": 18}
    | {"sliding_window": 512, "layer_types": [*[SLIDING] * 5, FULL] * 7},
    "gpt-oss-20b": config("gpt_oss", "GptOss", 24, 2880, 64, 8, 2880, 131_072, head_dim=64)
    | {"num_local_experts": 32, "sliding_window": 128, "layer_types": [SLIDING, FULL] * 12},
    "GLM-4.5-Air": config("glm4_moe", "Glm4Moe", 46, 4096, 96, 8, 10944, 131_072, head_dim=128),
    "GLM-5": config("glm_moe_dsa", "GlmMoeDsa", 78, 6144, 64, 64, 12288, 202_752, **_LATENT)
    | _INDEXER
    | {"qk_nope_head_dim": 192, "v_head_dim": 256},
    "DeepSeek-V3": configs.DEEPSEEK_V3,
    "DeepSeek-V3.2": DEEPSEEK_V32,
    "DeepSeek-V4-Flash": DEEPSEEK_V4,
    "Kimi-Linear-48B": config("kimi_linear", "KimiLinear", 27, 2304, 32, 32, 9216, 1_048_576)
    | _LATENT
    | {
        "mla_use_nope": True,
        "linear_attn_config": {
            "num_heads": 32,
            "head_dim": 128,
            "short_conv_kernel_size": 4,
            "full_attn_layers": _KIMI_FULL,
            "kda_layers": [layer for layer in range(1, 28) if layer not in _KIMI_FULL],
        },
    },
    "MiMo-V2-Flash": MIMO_V2,
    "Nemotron-3-Nano": config("nemotron_h", "NemotronH", 52, 2688, 32, 2, 1856, 262_144)
    | _NEMOTRON
    | {"hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME"},
    "Nemotron-Super-49B": config("llama", "DeciLM", 80, 8192, 64, None, 28672, 131_072)
    | {"block_configs": nas_blocks([*[8] * 42, *[None] * 31, *[8] * 7])},
    "granite-4.0-h-small": config(
        "granitemoehybrid", "GraniteMoeHybrid", 40, 4096, 32, 8, 768, 131_072
    )
    | _MAMBA
    | {"mamba_n_heads": 128, "mamba_d_head": 64, "mamba_d_state": 128}
    | {"layer_types": [*["mamba"] * 5, "attention", *["mamba"] * 4] * 4},
    "Falcon-H1-7B": config("falcon_h1", "FalconH1", 44, 3072, 12, 2, 12288, 262_144, head_dim=128)
    | _MAMBA
    | {"mamba_n_heads": 24, "mamba_d_head": 128, "mamba_d_state": 256, "mamba_d_ssm": 3072},
    "LFM2-1.2B": config("lfm2", "Lfm2", 16, 2048, 32, 8, 12288, 128_000, conv_L_cache=3)
    | {"full_attn_idxs": [2, 5, 8, 10, 12, 14], "conv_dim": 2048, "block_dim": 2048},
    "Olmo-3-7B": config("olmo3", "Olmo3", 32, 4096, 32, 32, 11008, 65_536, sliding_window=4096)
    | {"layer_types": [SLIDING, SLIDING, SLIDING, FULL] * 8},
}
SPLIT = ("Qwen3-30B-A3B", "Qwen3.5-27B", "Nemotron-3-Nano")
"""These are also measured on the first of eight GPUs."""
CONTEXTS = (8192, 32_768)
BATCH_TOKENS = 2048
RECORD = Path(__file__).with_name("public_shapes.jsonl")
"""What vLLM plans for each shape on an H100, as `make vllm-tables` wrote it."""
