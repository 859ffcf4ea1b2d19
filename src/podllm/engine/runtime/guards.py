"""Refuses requests that vLLM accepts, and that then kill its engine or spoil others' answers."""

from typing import Any

from vllm import SamplingParams, envs
from vllm.exceptions import VLLMValidationError

from podllm.fields.casts import INT64_MAX

# The GPU sampler keeps these lists in tables of a fixed size, and raises in mid-step past it.
_MOST_TOKEN_IDS = {"allowed_token_ids": 1024, "logit_bias": 1024}
_MOST_STOP_TOKEN_IDS = 120  # The table holds 128, and the model's own end tokens join them.
_MOST_BAD_WORD_CHARACTERS = 10_000


def check_seed(params: SamplingParams) -> None:
    if params.seed is not None and params.seed + params.n - 1 > INT64_MAX:
        raise VLLMValidationError(
            f"seed plus n must fit 64 bits, since sample i has seed + i, got {params.seed}",
            parameter="seed",
        )


def check_params(params: SamplingParams, config: Any, tokenizer: Any) -> None:
    check_seed(params)
    # The V1 model runner would return these as the top logprobs of every request in the batch.
    has_v2_runner = getattr(config, "use_v2_model_runner", True)  # After 0.32 it is the only one.
    if params.logprob_token_ids and (config.speculative_config or not has_v2_runner):
        raise VLLMValidationError(
            "logprob_token_ids needs vLLM's V2 model runner and no speculative decoding. "
            "Use logprobs on this worker.",
            parameter="logprob_token_ids",
        )
    limits = _MOST_TOKEN_IDS | (
        {"stop_token_ids": _MOST_STOP_TOKEN_IDS} if params.min_tokens else {}
    )
    for name, most in limits.items():
        if (count := len(getattr(params, name) or ())) > most:
            raise VLLMValidationError(
                f"{name} may name at most {most} tokens, got {count}", parameter=name
            )
    if params.bad_words and _bad_words_overflow(params, tokenizer):
        raise VLLMValidationError(
            "bad_words is too long: with and without a leading space, its words may come to "
            f"{envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS} tokens in all",
            parameter="bad_words",
        )


def _bad_words_overflow(params: SamplingParams, tokenizer: Any) -> bool:
    # They are tokenized on the event loop.
    if sum(map(len, params.bad_words)) > _MOST_BAD_WORD_CHARACTERS:
        return True
    trial = SamplingParams(bad_words=params.bad_words)
    trial.update_from_tokenizer(tokenizer)
    return bool(sum(map(len, trial.bad_words_token_ids)) > envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS)
