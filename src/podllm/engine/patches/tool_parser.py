"""Keeps a tool parser that podllm chose away from requests without tools.

vLLM runs it on every chat, where some parsers cut markup out of the text or add a grammar.
"""

from typing import Any

from vllm.parser import DelegatingParser

from podllm.system.patching import require


class _ParserByTools:
    """Stands in for a parser's class, and makes a `plain` one for a request without tools."""

    def __init__(self, full: type[Any], plain: type[Any] | None) -> None:
        self._full, self._plain = full, plain

    def __getattr__(self, name: str) -> Any:
        return getattr(self._full, name)

    def __call__(self, tokenizer: Any, tools: Any = None, *args: Any, **options: Any) -> Any:
        kind = self._full if tools else self._plain
        return kind and kind(tokenizer, tools, *args, **options)


def confine_tool_parser(state: Any) -> None:
    """Call it on the app's state, once that is initialised."""
    renderer, chat = state.online_renderer, getattr(state, "openai_serving_chat", None)
    if not (chat and state.args.tool_call_parser):
        return
    messages, responses = state.anthropic_serving_messages, state.openai_serving_responses
    require(
        "keep the tool parser from requests without tools",
        lambda: (renderer.parser, chat.parser_cls, messages.parser_cls, responses.parser),
    )
    full, plain = renderer.parser, None
    if full.reasoning_parser_cls:
        plain = type(full.__name__, (full,), {"tool_parser_cls": None})
    chat.parser_cls = messages.parser_cls = responses.parser = _ParserByTools(full, plain)
    renderer.parser = _ParserByTools(full, plain or DelegatingParser)  # It cannot take None.
