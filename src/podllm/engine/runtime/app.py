"""vLLM's OpenAI app, and what it shows of the model."""

import asyncio
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any, get_args

from pydantic import BaseModel
from starlette.middleware.exceptions import ExceptionMiddleware
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.renderers.hf import resolve_chat_template
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.tool_parsers import utils as tool_utils
from vllm.utils.mistral import is_mistral_tokenizer

from podllm.engine.options import EngineOptions
from podllm.engine.patches.prefill import continue_prefills
from podllm.engine.patches.routes import share_event_loop
from podllm.engine.patches.startup import tokenizer_copies_put_off
from podllm.engine.patches.tool_parser import confine_tool_parser
from podllm.engine.runtime.failures import own_bug
from podllm.engine.runtime.shared_llm import SharedLLM
from podllm.jobs import routes
from podllm.jobs.engine_protocol import ModelInfo
from podllm.vllm_releases import speed_ups_apply

_GENERATE = ("generate",)


class AppBuilder:
    """Builds the app while the engine loads, where its routes can be known that early."""

    def __init__(self, options: EngineOptions) -> None:
        self.options, self._args = options, options.args
        self._early: Future[Any] | None = None
        self._copies: list[Callable[[], object]] = []

    @contextmanager
    def while_engine_loads(self, config: Any) -> Iterator[None]:
        """No thread may exist until the block has forked the engine, so ours starts at the fork."""
        model = config.model_config
        only_generates = model.runner_type == "generate" and not model.is_multimodal_model
        armed = (
            speed_ups_apply() and only_generates and config.parallel_config.data_parallel_size == 1
        )
        owner = os.getpid()

        def build() -> Any:
            if self._copies and self._args.chat_template is None:
                # The app's warm-up loads the tokenizer again to find this, unless it is known.
                tokenizer = cached_tokenizer_from_config(model)
                resolve_chat_template(tokenizer, None, None, model_config=model)
            self._copy_tokenizer()
            return build_app(self._args, _GENERATE, model)

        def after_fork() -> None:
            if armed and self._early is None and os.getpid() == owner:
                pool = ThreadPoolExecutor(1)
                self._early = pool.submit(build)
                pool.shutdown(wait=False)

        os.register_at_fork(after_in_parent=after_fork)
        try:
            with tokenizer_copies_put_off(self._copies) if armed else nullcontext():
                yield
        finally:
            armed = False

    def _copy_tokenizer(self) -> None:
        while self._copies:
            self._copies.pop()()

    async def open(self, llm: SharedLLM, lifetime: AsyncExitStack) -> Any:
        tasks = tuple(await llm.get_supported_tasks())
        app = await asyncio.wrap_future(self._early) if self._early else None
        self._copy_tokenizer()
        if app is None or tasks != _GENERATE:
            app = build_app(self._args, tasks, llm.model_config)
        await init_app_state(llm, app.state, self._args, tasks)
        if self.options.confines_tool_parser:
            confine_tool_parser(app.state)
        if messages := getattr(app.state, "anthropic_serving_messages", None):
            continue_prefills(messages)
        share_event_loop(app.state)
        _answer_own_bugs_with_500(app)
        app.state.server = SimpleNamespace(should_exit=False)  # Its error handlers expect one.
        await lifetime.enter_async_context(app.router.lifespan_context(app))
        return app


def _answer_own_bugs_with_500(app: Any) -> None:
    async def handle(vllm_handler: Any, request: Any, error: Exception) -> Any:
        return await vllm_handler(request, own_bug(error) or error)

    # The app has built its middleware already, so a handler that is added to it would go unused.
    layer = app.middleware_stack = app.middleware_stack or app.build_middleware_stack()
    while not isinstance(layer, ExceptionMiddleware):
        layer = layer.app
    for kind in app.exception_handlers.keys() & {ValueError, TypeError, OverflowError}:
        layer.add_exception_handler(kind, partial(handle, app.exception_handlers[kind]))


def describe_model(llm: SharedLLM, app: Any, options: EngineOptions) -> ModelInfo:
    config, tokenizer = llm.model_config, llm.renderer.tokenizer
    vocabulary = config.get_vocab_size()
    models = app.state.openai_serving_models
    chat = getattr(app.state, "openai_serving_chat", None)
    args, renderer = app.state.args, app.state.online_renderer
    reasons = renderer.parser is not None and renderer.parser.reasoning_parser_cls is not None
    return ModelInfo(
        names=[model.name for model in models.base_model_paths],
        adapters=list(models.lora_requests),
        context=config.max_model_len,
        vocabulary=vocabulary,
        longest_token=tokenizer.max_chars_per_token if tokenizer else 1,
        max_logprobs=vocabulary if config.max_logprobs == -1 else config.max_logprobs,
        max_sequences=llm.slots.capacity,
        default_temperature=config.get_diff_sampling_param().get("temperature", 1.0),
        output_cap=chat and chat.override_max_tokens,
        steps_may_merge=not (reasons or renderer.use_harmony),
        routes=_offered_routes(app),
        paths={"model": config.model, "tokenizer": config.tokenizer}
        | {f"adapter {one.name}": one.path for one in args.lora_modules or ()},
        uses_harmony=renderer.use_harmony,
        tool_types=(
            *ModelInfo.tool_types,
            *(("tool_search",) if hasattr(tool_utils, "is_client_tool_search") else ()),
            *(("mcp", "web_search_preview", "code_interpreter") if args.tool_server else ()),
        ),
        shows_tools=not options.parsers or options.parsers.shows_tools,
        shows_calls=not options.parsers or options.parsers.shows_calls,
        # vLLM takes tools for these two formats even with no parser.
        parses_tools=bool(
            args.tool_call_parser or renderer.use_harmony or is_mistral_tokenizer(tokenizer)
        ),
    )


def _offered_routes(app: Any) -> dict[str, frozenset[str]]:
    present = {getattr(route, "path", None): route for route in app.routes}
    return {
        path: frozenset(_field_names(_body_type(present[path])))
        for path in routes.OFFERED
        if path in present
    }


def _body_type(route: Any) -> Any:
    body = getattr(route, "body_field", None)
    return body and body.field_info.annotation


def _field_names(annotation: Any) -> Iterator[str]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield from annotation.model_fields
    else:
        for member in get_args(annotation):
            yield from _field_names(member)
