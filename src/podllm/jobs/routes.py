"""The OpenAI routes on offer, and those of vLLM's app that stay closed."""

from fnmatch import fnmatchcase
from urllib.parse import unquote

from podllm.config import Settings
from podllm.errors import InvalidRequest
from podllm.fields.casts import show
from podllm.jobs.engine_protocol import ModelInfo

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
COUNT_TOKENS = "/v1/messages/count_tokens"
MODELS = "/v1/models"
TOKENIZER_INFO = "/tokenizer_info"
GENERATING = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)
AUDIO = ("/v1/audio/transcriptions", "/v1/audio/translations")
PROMPT_FIELDS = dict.fromkeys((CHAT, MESSAGES, COUNT_TOKENS), "messages")
PROMPT_FIELDS |= {COMPLETIONS: "prompt", RESPONSES: "input"}
LIST_FIELDS = ("prompt", "input", "documents", "queries", "items", "text_1", "text_2", "data_2")
"""The fields that may hold many texts, each of them a sequence in the engine."""

OFFERED = {
    **dict.fromkeys((MODELS, "/health", "/version", "/metrics", TOKENIZER_INFO), "GET"),
    **dict.fromkeys((*GENERATING, COUNT_TOKENS, *AUDIO), "POST"),
    **dict.fromkeys(("/v1/embeddings", "/classify", "/pooling"), "POST"),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank", "/v1/score", "/score"), "POST"),
    **dict.fromkeys(("/tokenize", "/detokenize"), "POST"),
}
"""Each route's method."""

_CLOSED = {
    "it controls the engine, which all jobs share": (
        *("/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/start_profile", "/stop_profile"),
        *("/reset_prefix_cache", "/reset_mm_cache", "/reset_encoder_cache", "/collective_rpc"),
        *("/sleep", "/wake_up", "/is_sleeping", "/release_kv_cache_memory", "/pause", "/resume"),
        *("/is_paused", "/abort_requests", "/scale_elastic_ep", "/is_scaling_elastic_ep"),
        *("/fault_tolerance/*", "/*_weight_transfer_engine", "/*_weight_update", "/weight_info"),
        *("/update_weights", "/update_weight_version", "/weight_checker", "/get_world_size"),
    ),
    "it describes vLLM's own server, which does not run here": (
        *("/load", "/server_info", "/kv_event_sources", "/ping", "/ready", "/readyz", "/docs"),
    ),
    "it needs state that workers do not share": ("/v1/responses/*",),
    "it needs a connection that stays open": ("/v1/realtime",),
    "it is a step of vLLM's disaggregated serving": ("*/render", "*/derender", "/inference/*"),
    "its body would pass by the limits on a job": (
        *("/invocations", "/v1/chat/completions/batch", "/generative_scoring", "/v1/systemone"),
        *("/v2/embed", "/cohere/*"),
    ),
}
_LONGEST_PATH = 2000


def why_closed(route: str) -> str | None:
    matching = (why for why, paths in _CLOSED.items() if any(fnmatchcase(route, p) for p in paths))
    return next(matching, None)


def tidy(path: str) -> str:
    """Remove doubled or trailing slashes, which come of joining a base URL to a route."""
    return path if len(path) > _LONGEST_PATH else "/" + "/".join(filter(None, path.split("/")))


def split(route: object) -> tuple[object, str | None]:
    """Return the route as `OFFERED` spells it, and the id in `/v1/models/{id}`."""
    if not isinstance(route, str):
        return route, None
    path = tidy(route)
    if path.startswith(f"{MODELS}/") and len(path) <= _LONGEST_PATH:
        return MODELS, unquote(path.removeprefix(f"{MODELS}/"))
    return path, None


def check_route(route: object, field: str, settings: Settings, model: ModelInfo) -> str:
    allowed = [one for one in OFFERED if one in (settings.allowed_routes or OFFERED)]
    if isinstance(route, str) and route in allowed and route in model.routes:
        return route
    if not isinstance(route, str) or route not in OFFERED:
        reason = isinstance(route, str) and why_closed(route[:_LONGEST_PATH])
        why = f"is not offered: {reason}" if reason else "is not offered"
    elif route not in allowed:
        why = "is not in this worker's ALLOWED_ROUTES"
    elif route == TOKENIZER_INFO:
        why = "is turned off by ENABLE_TOKENIZER_INFO_ENDPOINT"
    else:
        why = f"cannot be served by the model {model.names[0]}"
    usable = ", ".join(one for one in allowed if one in model.routes)
    raise InvalidRequest(f"The route {show(route)} {why}. These are: {usable}", field, 404)
