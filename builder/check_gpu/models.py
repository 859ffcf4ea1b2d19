"""Models with the shapes of public ones, a tokenizer of single bytes, and no weights."""

import base64
import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

Json = dict[str, Any]


def _config(architecture: str, model_type: str, shape: tuple[int, ...], **more: Any) -> Json:
    names = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"
    return {
        "architectures": [architecture],
        "model_type": model_type,
        **dict(zip((*names, "num_key_value_heads"), shape, strict=True)),
        "hidden_act": "silu",
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "torch_dtype": "bfloat16",
        "vocab_size": 151936,
        **more,
    }


QWEN3_8B = _config("Qwen3ForCausalLM", "qwen3", (4096, 12288, 36, 32, 8), head_dim=128)
QWEN25_14B = _config("Qwen2ForCausalLM", "qwen2", (5120, 13824, 48, 40, 8), torch_dtype="float16")
QWEN3_30B_A3B = _config("Qwen3MoeForCausalLM", "qwen3_moe", (2048, 6144, 48, 32, 4), head_dim=128)
QWEN3_30B_A3B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_VISION_TOKENS = {"image_token_id": 259, "video_token_id": 260}
_VISION_TOKENS |= {"vision_start_token_id": 261, "vision_end_token_id": 262}
QWEN25_VL_7B = _config(
    "Qwen2_5_VLForConditionalGeneration",
    "qwen2_5_vl",
    (3584, 18944, 28, 28, 4),
    rope_scaling={"type": "mrope", "mrope_section": [16, 24, 24]},
    vision_config={"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16},
    **_VISION_TOKENS,
)
_ROPE = {"rope_type": "default", "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]}
QWEN35_9B: Json = {
    "architectures": ["Qwen3_5ForConditionalGeneration"],
    "model_type": "qwen3_5",
    "text_config": _config(
        "Qwen3_5ForCausalLM",
        "qwen3_5_text",
        (4096, 12288, 32, 16, 4),
        head_dim=256,
        full_attention_interval=4,  # The other layers have linear attention.
        rope_parameters=_ROPE,
        mamba_ssm_dtype="float32",
    ),
    "vision_config": {"depth": 27, "hidden_size": 1152, "num_heads": 16, "out_hidden_size": 4096},
    **_VISION_TOKENS,
}
QWEN35_27B = QWEN35_9B | {
    "text_config": QWEN35_9B["text_config"]
    | {"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 64}
    | {"num_attention_heads": 24, "linear_num_value_heads": 48},
    "vision_config": QWEN35_9B["vision_config"] | {"out_hidden_size": 5120},
}
MISTRAL_SMALL: Json = {
    "dim": 5120,
    "n_layers": 40,
    "head_dim": 128,
    "hidden_dim": 32768,
    "n_heads": 32,
}
MISTRAL_SMALL |= {"n_kv_heads": 8, "vocab_size": 131072, "max_position_embeddings": 32768}
MISTRAL_SMALL |= {"norm_eps": 1e-5, "rope_theta": 1e8, "dtype": "bfloat16"}

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
W4A16 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}},
    "ignore": ["lm_head", "re:.*mlp.gate$"],
}
MLX = {"group_size": 64, "bits": 4}

_CONFIGS: dict[str, Json] = {
    "dense": QWEN3_8B,
    "moe": QWEN3_30B_A3B,
    "awq": QWEN25_14B | {"quantization_config": AWQ},
    "fp8": QWEN3_8B | {"quantization_config": FP8},
    "w4a16": QWEN3_30B_A3B | {"quantization_config": W4A16},
    "mlx": QWEN3_8B | {"quantization": MLX, "quantization_config": MLX},
    "dense-sized": QWEN3_8B,
    "hybrid-9b": QWEN35_9B,
    "hybrid-unsized": QWEN35_9B,
    "hybrid-27b": QWEN35_27B,
    "hybrid-27b-fp8": QWEN35_27B
    | {"quantization_config": FP8 | {"modules_to_not_convert": ["visual"]}},
    "vision": QWEN25_VL_7B,
}
# These have a hole in their file where the weights would be, for what goes by their size.
_GIGABYTES = {"dense-sized": 16.4, "hybrid-9b": 17.3, "hybrid-27b": 52.8, "hybrid-27b-fp8": 28.4}
_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|image_pad|>", "<|video_pad|>"]
_SPECIAL += ["<|vision_start|>", "<|vision_end|>"]


def write_models(root: Path) -> None:
    """One folder under `root` for each kind."""
    for name, config in _CONFIGS.items():
        _write(root / name, "model.safetensors", {"config.json": config, **_tokenizer()})
    for name, gigabytes in _GIGABYTES.items():
        _write_hole(root / name / "model.safetensors", int(gigabytes * 1e9))
    for name in (name for name, config in _CONFIGS.items() if "vision_config" in config):
        patch = 14 if name == "vision" else 16
        processor = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": patch}
        (root / name / "preprocessor_config.json").write_text(json.dumps(processor))
    mistral = {"params.json": MISTRAL_SMALL | {"vocab_size": 356}, "tekken.json": _tekken()}
    _write(root / "mistral", "consolidated.safetensors", mistral)
    speculator = speculators_config(str(root / "dense"), QWEN3_8B)
    _write(root / "speculators", "model.safetensors", {"config.json": speculator})
    write_adapter(root / "adapter", QWEN3_8B["hidden_size"])
    write_adapter(root / "dora", QWEN3_8B["hidden_size"], use_dora=True)


def write_adapter(folder: Path, width: int, layer: str = "model.layers.0", **config: Any) -> Path:
    """A LoRA adapter of zeros, for one query projection of that width."""
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["q_proj"], **config}
    module, rank = f"base_model.model.{layer}.self_attn.q_proj", config["r"]
    shapes = {f"{module}.lora_A.weight": (rank, width), f"{module}.lora_B.weight": (width, rank)}
    _write(folder, "adapter_model.safetensors", {"adapter_config.json": config}, shapes)
    return folder


def speculators_config(verifier: str, shape: Json) -> Json:
    """An EAGLE-3 draft model for `verifier`, whose configuration is `shape`."""
    return {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "speculators_config": {
            "algorithm": "eagle3",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": 3}],
            "verifier": {"architectures": shape["architectures"], "name_or_path": verifier},
        },
        "transformer_layer_config": shape | {"model_type": "llama", "num_hidden_layers": 1},
        "draft_vocab_size": 32000,
    }


def _write(
    folder: Path,
    weights: str,
    files: dict[str, Json],
    shapes: dict[str, tuple[int, int]] | None = None,
) -> None:
    folder.mkdir(parents=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    zeros = {name: np.zeros(shape, np.float16) for name, shape in (shapes or {}).items()}
    save_file(zeros, folder / weights)


def _write_hole(path: Path, size: int) -> None:
    header = json.dumps({"hole": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}})
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header.encode())
        file.truncate(file.tell() + size)


def _tokenizer() -> dict[str, Json]:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    config = {
        "tokenizer_class": "Qwen2Tokenizer",
        "eos_token": "<|im_end|>",
        "chat_template": "{% for message in messages %}{{ message.content }}{% endfor %}",
    }
    return {"tokenizer.json": json.loads(tokenizer.to_str()), "tokenizer_config.json": config}


def _tekken() -> Json:
    sizes = {"num_vocab_tokens": 256, "default_vocab_size": 356, "default_num_special_tokens": 100}
    vocabulary = [
        {"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode(), "token_str": None}
        for byte in range(256)
    ]
    return {"config": {"pattern": r"\s+|\S+", "version": "v7", **sizes}, "vocab": vocabulary}
