"""Models for tests and benchmarks."""

import json
import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import load_file, save_file

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
VOCABULARY = 49152
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
_PROCESSOR_FILES = [
    *_TOKENIZER_FILES,
    *("chat_template.json", "preprocessor_config.json", "processor_config.json"),
]


def fast_dtype() -> str:
    """A CPU without bfloat16 instructions takes several times as long over a batch in that type."""
    return "auto" if "bf16" in Path("/proc/cpuinfo").read_text() else "float32"


def make_fast_model(
    folder: Path, *, heads: int = 1, context: int = 4096, vocabulary: int = VOCABULARY
) -> Path:
    """Write a two-layer random Llama, which real vLLM steps on a CPU about as fast as a GPU would
    a real model."""
    folder.mkdir(parents=True, exist_ok=True)
    source = Path(snapshot_download(SMOL, allow_patterns=_TOKENIZER_FILES))
    for name in _TOKENIZER_FILES:
        shutil.copyfile(source / name, folder / name)

    hidden, inner, layers = 64 * heads, 128, 2
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "max_position_embeddings": context,
        "vocab_size": vocabulary,
        "rope_theta": 100000,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    }
    (folder / "config.json").write_text(json.dumps(config))

    shapes = {"model.embed_tokens": (vocabulary, hidden), "lm_head": (vocabulary, hidden)}
    norms = ["model.norm"]
    for layer in (f"model.layers.{number}" for number in range(layers)):
        shapes |= {f"{layer}.self_attn.{name}_proj": (hidden, hidden) for name in "qkvo"}
        shapes |= {f"{layer}.mlp.{name}_proj": (inner, hidden) for name in ("gate", "up")}
        shapes[f"{layer}.mlp.down_proj"] = (hidden, inner)
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
    random = np.random.default_rng(0)
    weights = {name: random.normal(0, 0.1, shape) for name, shape in shapes.items()}
    weights |= {name: np.ones(hidden) for name in norms}
    tensors = {f"{name}.weight": value.astype(np.float32) for name, value in weights.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def make_fast_vision_model(folder: Path, *, context: int = 8192, side: int = 512) -> Path:
    """Write the fast model with a one-layer random image encoder, behind SmolVLM's processor.

    An image takes up to 1,139 tokens, or 67 with `do_image_splitting` off. `side` is a tile's.
    """
    make_fast_model(folder, context=context, vocabulary=49280)
    text = json.loads((folder / "config.json").read_text())
    source = Path(snapshot_download(SMOL_VISION, allow_patterns=_PROCESSOR_FILES))
    for name in _PROCESSOR_FILES:
        shutil.copyfile(source / name, folder / name)
    processor = folder / "preprocessor_config.json"
    sizes = {"size": {"longest_edge": 4 * side}, "max_image_size": {"longest_edge": side}}
    processor.write_text(json.dumps(json.loads(processor.read_text()) | sizes))

    hidden, patch, scale = 32, side // 32, 4
    vision = {"hidden_size": hidden, "intermediate_size": hidden, "num_attention_heads": 1}
    vision |= {"num_hidden_layers": 1, "patch_size": patch, "image_size": side}
    config = {
        "architectures": ["Idefics3ForConditionalGeneration"],
        "model_type": "idefics3",
        "image_token_id": 49190,
        "pad_token_id": 2,
        "scale_factor": scale,
        "text_config": text,
        "vision_config": vision,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    }
    (folder / "config.json").write_text(json.dumps(config))

    linear = [f"self_attn.{name}_proj" for name in ("q", "k", "v", "out")] + ["mlp.fc1", "mlp.fc2"]
    modules = {f"encoder.layers.0.{name}": (hidden, hidden) for name in linear}
    modules |= {f"encoder.layers.0.layer_norm{number}": (hidden,) for number in (1, 2)}
    modules["post_layernorm"] = (hidden,)
    modules["embeddings.patch_embedding"] = (hidden, 3, patch, patch)
    shapes = {f"vision_model.{name}.weight": shape for name, shape in modules.items()}
    shapes |= {f"vision_model.{name}.bias": (hidden,) for name in modules}
    shapes["vision_model.embeddings.position_embedding.weight"] = ((side // patch) ** 2, hidden)
    shapes["connector.modality_projection.proj.weight"] = (text["hidden_size"], hidden * scale**2)
    random, weights = np.random.default_rng(0), folder / "model.safetensors"
    tensors = {k.replace("model.", "model.text_model."): v for k, v in load_file(weights).items()}
    for name, shape in shapes.items():
        tensors[f"model.{name}"] = random.normal(0, 0.1, shape).astype(np.float32)
    save_file(tensors, weights, metadata={"format": "pt"})
    return folder
