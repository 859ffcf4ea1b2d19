"""vLLM's options that are never passed on."""

from fnmatch import fnmatch

_NO_SERVER = "vLLM's own HTTP server does not run here"
_REASONS = {
    "api_key": "podllm's own servers take PODLLM_API_KEY",
    "config": "name a YAML file with VLLM_CONFIG_FILE",
    "model_tag": "name the model with MODEL_NAME",
    **dict.fromkeys(("master_addr", "master_port", "nnodes", "node_rank"), "a worker is one host"),
    **dict.fromkeys(
        (
            *("allow_credentials", "allowed_headers", "allowed_methods", "allowed_origins"),
            *("api_server_count", "data_parallel_multi_port_external_lb"),
            *("data_parallel_supervisor_port", "disable_access_log_for_endpoints"),
            *("disable_fastapi_docs", "dp_supervisor_*", "enable_offline_docs"),
            *("enable_ssl_refresh", "grpc", "grpc_port", "h11_*", "headless", "help", "host"),
            *("middleware", "port", "root_path", "ssl_*", "uds", "*uvicorn_*"),
        ),
        _NO_SERVER,
    ),
}

CONTAINER_NAMES = {"host", "port", "config", "help"}
"""As variables, these are so surely meant for something else that they get no warning."""


def why_reserved(name: str) -> str | None:
    return next((reason for pattern, reason in _REASONS.items() if fnmatch(name, pattern)), None)
