"""The sizes of well-known architectures, as their config.json gives them."""


def config(family, architecture, layers, width, heads, kv_heads, inner, context, **others):
    return {
        "model_type": family,
        "architectures": [f"{architecture}ForCausalLM"],
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": inner,
        "max_position_embeddings": context,
        "torch_dtype": "bfloat16",
        **others,
    }


LLAMA_8B = config("llama", "Llama", 32, 4096, 32, 8, 14336, 131_072)
LLAMA_70B = config("llama", "Llama", 80, 8192, 64, 8, 28672, 131_072)
MISTRAL_7B = config("mistral", "Mistral", 32, 4096, 32, 8, 14336, 32_768, sliding_window=4096)
QWEN2_7B = config("qwen2", "Qwen2", 28, 3584, 28, 4, 18944, 32_768, sliding_window=4096)
QWEN2_7B |= {"use_sliding_window": False, "max_window_layers": 21}
QWEN3_MOE = config("qwen3_moe", "Qwen3Moe", 48, 2048, 32, 4, 6144, 40_960, head_dim=128)
QWEN3_MOE |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
QWEN3_NEXT = config("qwen3_next", "Qwen3Next", 48, 2048, 16, 2, 5120, 262_144, head_dim=256)
DELTA_NET = {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_conv_kernel_dim": 4}
DELTA_NET |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
QWEN3_NEXT |= DELTA_NET
GEMMA2_9B = config("gemma2", "Gemma2", 42, 3584, 16, 8, 14336, 8192, head_dim=256)
GEMMA2_9B |= {"sliding_window": 4096}
GEMMA3_4B = {
    "model_type": "gemma3",
    "text_config": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 34,
        "hidden_size": 2560,
        "sliding_window": 1024,
    },
    "vision_config": {"num_hidden_layers": 27, "hidden_size": 1152, "num_attention_heads": 16},
}
DEEPSEEK_V3 = config("deepseek_v3", "DeepseekV3", 61, 7168, 128, 128, 18432, 163_840)
DEEPSEEK_V3 |= {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}
DEEPSEEK_V3 |= {"v_head_dim": 128, "n_routed_experts": 256, "moe_intermediate_size": 2048}
GPT2 = {"model_type": "gpt2", "n_layer": 12, "n_head": 12, "n_embd": 768, "n_positions": 1024}
FALCON_7B = {"model_type": "falcon", "num_hidden_layers": 32, "num_attention_heads": 71}
FALCON_7B |= {"hidden_size": 4544, "multi_query": True}
BERT = {"model_type": "bert", "num_hidden_layers": 6, "num_attention_heads": 12, "hidden_size": 384}
