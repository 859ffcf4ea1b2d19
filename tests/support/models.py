"""Models for tests and benchmarks."""

import json
import shutil
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import save_file

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY = 49152
_TOKENIZER_FILES = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]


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
