"""Every foreign name for a setting: older vLLM's, other RunPod workers' and LMFlow's.

Inside podllm a name is in lower case, as vLLM's Python spells it.
"""

from fnmatch import fnmatch

ALIASES = {
    "model": ("MODEL_NAME", "MODEL"),
    "revision": ("MODEL_REVISION", "REVISION"),
    "tokenizer": ("TOKENIZER", "TOKENIZER_NAME"),
    "hf_token": ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"),
    "model_base_path": ("MODEL_BASE_PATH", "BASE_PATH"),
    "tensor_parallel_size": ("NUM_GPU_SHARD", "TENSOR_PARALLEL_SIZE"),
    "served_model_name": ("OPENAI_SERVED_MODEL_NAME_OVERRIDE", "SERVED_MODEL_NAME"),
    "chat_template": ("CUSTOM_CHAT_TEMPLATE", "CHAT_TEMPLATE"),
    "response_role": ("OPENAI_RESPONSE_ROLE", "RESPONSE_ROLE"),
    "default_min_batch_size": ("DEFAULT_MIN_BATCH_SIZE", "MIN_BATCH_SIZE"),
    "default_batch_size_growth_factor": (
        "DEFAULT_BATCH_SIZE_GROWTH_FACTOR",
        "BATCH_SIZE_GROWTH_FACTOR",
    ),
    "podllm_api_key": ("PODLLM_API_KEY", "VLLM_API_KEY"),
    "startup_timeout": ("STARTUP_TIMEOUT", "VLLM_STARTUP_TIMEOUT"),
}
"""The variables of each setting that has several. Where they disagree, the first wins."""

RENAMED = {
    # worker-sglang's, which an endpoint keeps when it changes its image.
    "context_length": "max_model_len",
    "max_running_requests": "max_num_seqs",
    "tokenizer_path": "tokenizer",
    "json_model_override_args": "hf_overrides",
    # Older vLLM's.
    "speculative_method": "speculative_config.method",
    "speculative_model": "speculative_config.model",
    "speculative_model_quantization": "speculative_config.quantization",
    "speculative_draft_tensor_parallel_size": "speculative_config.draft_tensor_parallel_size",
    "speculative_max_model_len": "speculative_config.max_model_len",
    "num_speculative_tokens": "speculative_config.num_speculative_tokens",
    "ngram_prompt_lookup_max": "speculative_config.prompt_lookup_max",
    "ngram_prompt_lookup_min": "speculative_config.prompt_lookup_min",
}
"""Names that mean one of vLLM's options, or one key of a JSON option."""

TASKS = {
    "auto": {},
    "generate": {"runner": "generate"},
    "transcription": {"runner": "generate"},
    "embed": {"runner": "pooling", "convert": "embed"},
    "embedding": {"runner": "pooling", "convert": "embed"},
    "classify": {"runner": "pooling", "convert": "classify"},
    "score": {"runner": "pooling"},
    "reward": {"runner": "pooling"},
}
"""The options that replaced each value of `TASK`."""

TRANSLATED = {*RENAMED, "task", "disable_log_requests", "rope_scaling", "rope_theta"}
"""Old names that still take effect. The last two wait for the model's own rotary parameters."""

COMMON_WORDS = {"task", "runner", "convert"}
"""Options whose variables other programs set too."""

ZERO_IS_UNSET = {
    *("max_model_len", "max_num_batched_tokens", "num_gpu_blocks_override", "max_cpu_loras"),
    *("max_parallel_loading_workers", "num_speculative_tokens", "ngram_prompt_lookup_max"),
    *("ngram_prompt_lookup_min", "speculative_max_model_len"),
    "speculative_draft_tensor_parallel_size",
}
"""RunPod's forms send 0 for these when they are left empty."""

_SGLANG = "it is worker-sglang's, and its counterpart here is"
_IGNORED_BECAUSE = {
    "vLLM no longer has this option": (
        *("calculate_kv_scales", "device", "disable_async_output_proc"),
        *("disable_frontend_multiprocessing", "disable_logprobs_during_spec_decoding"),
        *("disable_mm_preprocessor_cache", "enable_prompt_adapter", "enable_reasoning"),
        *("engine_use_ray", "guided_decoding_disable_additional_properties"),
        *("guided_decoding_disable_any_whitespace", "guided_decoding_disable_fallback"),
        *("logits_processor_pattern", "long_lora_scaling_factors", "lora_extra_vocab_size"),
        *("max_context_len_to_capture", "max_long_partial_prefills", "max_num_partial_prefills"),
        *("max_paddings", "max_prompt_adapter_token", "max_prompt_adapters"),
        *("max_seq_len_to_capture", "multi_step_stream_outputs", "num_lookahead_slots"),
        *("num_scheduler_steps", "override_neuron_config", "preemption_check_period"),
        *("preemption_cpu_capacity", "preemption_mode", "qlora_adapter_name_or_path"),
        *("quantization_param_path", "scheduler_delay_factor", "spec_decoding_acceptance_method"),
        *("speculative_disable_by_batch_size", "speculative_disable_mqa_scorer", "swap_space"),
        *("tokenizer_pool_extra_config", "tokenizer_pool_size", "tokenizer_pool_type"),
        "typical_acceptance_sampler_posterior_alpha",
        *("typical_acceptance_sampler_posterior_threshold", "use_v2_block_manager"),
    ),
    "vLLM dropped it after 0.32": ("disable_cascade_attn", "log_config_file", "mamba_cache_mode"),
    "requests are logged only with ENABLE_LOG_REQUESTS": ("disable_logging_request",),
    "choose a back end with STRUCTURED_OUTPUTS_CONFIG instead": ("guided_decoding_backend",),
    "use POOLER_CONFIG instead": ("override_pooler_config",),
    "a job's time is limited by its endpoint's execution timeout": ("request_timeout",),
    "use DISTRIBUTED_EXECUTOR_BACKEND=ray instead": ("worker_use_ray",),
    f"{_SGLANG} GPU_MEMORY_UTILIZATION, which counts activations too": ("mem_fraction_static",),
    f"{_SGLANG} KV_CACHE_MEMORY_BYTES": ("max_total_tokens",),
    f"{_SGLANG} MAX_NUM_BATCHED_TOKENS": ("chunked_prefill_size", "max_prefill_tokens"),
    f"{_SGLANG} SCHEDULING_POLICY": ("schedule_policy",),
    f"{_SGLANG} ENABLE_EXPERT_PARALLEL": ("expert_parallel_size",),
    f"{_SGLANG} SPECULATIVE_CONFIG": (
        *("speculative_algorithm", "speculative_draft_model_path", "speculative_num_steps"),
        "speculative_num_draft_tokens",
    ),
    f"{_SGLANG} LORA_MODULES": ("lora_paths",),
    f"{_SGLANG} ATTENTION_BACKEND": (
        *("nsa_prefill_backend", "nsa_decode_backend", "enable_flashinfer_mla"),
    ),
    f"{_SGLANG} SEED": ("random_seed",),
    f"{_SGLANG} LOG_LEVEL": ("log_level_http",),
    f"{_SGLANG} ENABLE_LOG_REQUESTS": ("log_requests",),
    f"{_SGLANG} ENABLE_PREFIX_CACHING": ("disable_radix_cache",),
    f"{_SGLANG} ENFORCE_EAGER": ("disable_cuda_graph",),
    f"{_SGLANG} COMPILATION_CONFIG": ("enable_torch_compile",),
    f"{_SGLANG} ENABLE_CHUNKED_PREFILL": ("enable_mixed_chunk",),
    f"{_SGLANG} ASYNC_SCHEDULING": ("enable_overlap",),
    f"{_SGLANG} ENABLE_PROMPT_TOKENS_DETAILS": ("enable_cache_report",),
    f"{_SGLANG} VLLM_SKIP_P2P_CHECK": ("enable_p2p_check",),
    f"{_SGLANG} /metrics, which is always on": ("enable_metrics",),
    "it is worker-sglang's, and has no counterpart here": (
        *("schedule_conservativeness", "load_balance_method", "file_storage_path"),
        *("sampling_backend", "show_time_cost", "disable_outlines_disk_cache"),
        "triton_attention_reduce_in_fp32",
    ),
}
REMOVED = {name: reason for reason, names in _IGNORED_BECAUSE.items() for name in names}
"""Names with no successor, each with the reason that its warning gives."""

_RESERVED_BECAUSE = {
    "podllm's own servers take PODLLM_API_KEY": ("api_key",),
    "name a YAML file with VLLM_CONFIG_FILE": ("config",),
    "name the model with MODEL_NAME": ("model_tag",),
    "a worker is one host": ("master_addr", "master_port", "nnodes", "node_rank"),
    "vLLM's own HTTP server does not run here": (
        *("allow_credentials", "allowed_headers", "allowed_methods", "allowed_origins"),
        *("api_server_count", "data_parallel_multi_port_external_lb"),
        *("data_parallel_supervisor_port", "disable_access_log_for_endpoints"),
        *("disable_fastapi_docs", "dp_supervisor_*", "enable_offline_docs"),
        *("enable_ssl_refresh", "grpc", "grpc_port", "h11_*", "headless*", "help", "host"),
        *("middleware", "port", "root_path", "ssl_*", "uds", "*uvicorn_*"),
    ),
}
"""vLLM's options that are never passed on."""

GENERATOR_NAMES = {
    **dict.fromkeys(("model", "model_path", "llm"), "model_name"),
    "tensor_parallel": "tensor_parallel_size",
    "load_dtype": "dtype",
}
"""Other libraries' keywords that `Generator` takes, each with its setting."""

TRANSFORMERS_NAMES = {"stop_strings": "stop", "min_new_tokens": "min_tokens"}
TRANSFORMERS_ONLY = (
    *("transformers_version", "_from_model_config", "pad_token_id", "bos_token_id"),
    *("use_cache", "cache_implementation", "output_attentions", "output_hidden_states"),
)
"""Fields of a `GenerationConfig` that tell Transformers how to run, and change no answer."""

BATCH_NAMES = {
    **dict.fromkeys(("model_name", "model_name_or_path"), "model"),
    **dict.fromkeys(("results_path", "inference_results_path"), "output"),
    **dict.fromkeys(("vllm_inference_batch_size", "inference_batch_size"), "batch_size"),
    "dataset_path": "input",
    "enable_decode_inference_result": "detokenize",
    "distributed_inference_num_instances": "instances",
    "enable_distributed_vllm_inference": "enable_distributed_inference",
    "torch_dtype": "dtype",
    **{
        f"{prefix}_{name}": name
        for prefix in ("vllm", "inference")
        for name in (
            *("tensor_parallel_size", "data_parallel_size"),
            *("gpu_memory_utilization", "max_model_len"),
        )
    },
}
"""LMFlow's names for the options of `podllm batch`."""

BATCH_IGNORED = {
    **dict.fromkeys(("use_vllm", "inference_engine", "preprocessing_num_workers")),
    **dict.fromkeys(("save_results", "save_inference_results")),
    "conversation_template": "conversations go through the model's own chat template. "
    "For another, give its Jinja file with --chat-template",
    "use_flash_attention": "vLLM chooses the fastest attention itself. "
    "To force one, use --attention-backend",
}
"""LMFlow's options that a batch does not apply. One that could matter has a warning's text."""

FITNESS_LIMITS = {
    **dict.fromkeys(("runpod_min_memory_gb", "runpod_min_disk_percent"), "float"),
    **dict.fromkeys(("runpod_network_check_timeout", "runpod_gpu_benchmark_timeout"), "int"),
    **dict.fromkeys(("runpod_gpu_test_timeout", "runpod_gpu_max_error_messages"), "int"),
}
"""The numbers that RunPod's SDK reads for its checks. A mistyped one would fail every host."""

_MAIN_NAMES = {alias.lower(): name for name, aliases in ALIASES.items() for alias in aliases}


def main_name(name: str) -> str:
    return _MAIN_NAMES.get(name, name)


def opposite(name: str) -> str:
    """Swap `enable_` and `disable_`. After 0.32, vLLM takes each such switch in both spellings."""
    verb, _, rest = name.partition("_")
    return {"enable": f"disable_{rest}", "disable": f"enable_{rest}"}.get(verb, "")


def variables(name: str) -> tuple[str, ...]:
    """The environment variables that set `name`, the winning one first."""
    return ALIASES.get(name, (name.upper(),))


def why_reserved(name: str) -> str | None:
    for reason, patterns in _RESERVED_BECAUSE.items():
        if any(fnmatch(name, pattern) for pattern in patterns):
            return reason
    return None
