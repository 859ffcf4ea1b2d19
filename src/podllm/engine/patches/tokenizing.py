"""Shares vLLM's one tokenizer thread between jobs. As a speed-up, short prompts skip it."""

from collections.abc import Sequence
from typing import Any

from podllm.system.patching import wrap
from podllm.vllm_releases import speed_ups_apply

_PURPOSE = "share the tokenizer between jobs"
_PROMPTS_PER_TURN = 16
_CHARACTERS_INLINE = 1000  # Under a millisecond: less than the way to the thread and back.


def share_tokenizer(renderer: Any) -> None:
    wrap(renderer, "tokenize_prompts_async", _in_turns, _PURPOSE)
    if speed_ups_apply():
        from vllm.tokenizers.hf import ThreadSafeHFTokenizerMixin

        async def tokenize(in_thread: Any, prompt: Any, /, *args: Any, **kwargs: Any) -> Any:
            text = prompt.get("prompt")
            is_short = isinstance(text, str) and len(text) <= _CHARACTERS_INLINE
            if is_short and isinstance(renderer.tokenizer, ThreadSafeHFTokenizerMixin):
                return renderer.tokenize_prompt(prompt, *args, **kwargs)
            return await in_thread(prompt, *args, **kwargs)

        wrap(renderer, "tokenize_prompt_async", tokenize, _PURPOSE)


async def _in_turns(tokenize: Any, prompts: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
    """A route would queue all of a job's prompts at once."""
    tokenized = []
    for first in range(0, len(prompts), _PROMPTS_PER_TURN):
        tokenized += await tokenize(prompts[first : first + _PROMPTS_PER_TURN], *args, **kwargs)
    return tokenized
