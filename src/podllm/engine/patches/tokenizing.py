"""Shares vLLM's one tokenizer thread between jobs."""

from collections.abc import Sequence
from typing import Any

from vllm.renderers import BaseRenderer
from vllm.tokenizers.hf import ThreadSafeHFTokenizerMixin

from podllm.system.patching import require

require(
    "share the tokenizer between jobs",
    lambda: (
        BaseRenderer.tokenize_prompts_async,
        BaseRenderer.tokenize_prompt_async,
        BaseRenderer.tokenize_prompt,
    ),
)

_PROMPTS_PER_TURN = 16
_CHARACTERS_INLINE = 1000  # Under a millisecond: less than the way to the thread and back.


def share_tokenizer(renderer: BaseRenderer) -> None:
    tokenize_all, in_thread = renderer.tokenize_prompts_async, renderer.tokenize_prompt_async

    async def in_turns(prompts: Sequence[Any], params: Any) -> list[Any]:
        """A route would queue all of a job's prompts at once."""
        tokenized = []
        for first in range(0, len(prompts), _PROMPTS_PER_TURN):
            tokenized += await tokenize_all(prompts[first : first + _PROMPTS_PER_TURN], params)
        return tokenized

    async def tokenize(prompt: Any, params: Any) -> Any:
        text = prompt.get("prompt")
        is_short = isinstance(text, str) and len(text) <= _CHARACTERS_INLINE
        if is_short and isinstance(renderer.tokenizer, ThreadSafeHFTokenizerMixin):
            return renderer.tokenize_prompt(prompt, params)
        return await in_thread(prompt, params)

    renderer.tokenize_prompts_async, renderer.tokenize_prompt_async = in_turns, tokenize
