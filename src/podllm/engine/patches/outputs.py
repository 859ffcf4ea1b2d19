"""Reaches into vLLM's handling of the engine's outputs."""

from collections.abc import Callable
from typing import Any

from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.detokenizer import IncrementalDetokenizer
from vllm.v1.engine.output_processor import RequestOutputCollector

from podllm.system.patching import require

require("notice an idle engine's death", lambda: AsyncLLM._run_output_handler)
require("pace a stream", lambda: (RequestOutputCollector.put, RequestOutputCollector.get_nowait))
require("count a stopped job's tokens", lambda: IncrementalDetokenizer.num_output_tokens)


def start_output_handler(llm: Any) -> None:
    """vLLM would start it only with the first request."""
    llm._run_output_handler()


def redirect_outputs(collector: Any, put: Callable[[Any], None]) -> None:
    """Send a request's outputs to `put`, beginning with any that has come already."""
    collector.put = put
    if early := collector.get_nowait():
        put(early)


def progress_of(llm: Any, request_id: str) -> tuple[int, Callable[[], int]]:
    """The prompt's length, and a function that counts what all its samples have generated."""
    processor = llm.output_processor
    parent = processor.parent_requests.get(request_id)
    ids = parent.child_requests if parent else [request_id]
    states = [state for one in ids if (state := processor.request_states.get(one))]
    counts = [state.detokenizer.num_output_tokens for state in states]
    return (states[0].prompt_len if states else 0), lambda: sum(count() for count in counts)
