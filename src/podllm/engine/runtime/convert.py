"""Converts `Sampling` to vLLM's parameters, and vLLM's outputs to deltas."""

import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from vllm import SamplingParams
from vllm.sampling_params import (
    RepetitionDetectionParams,
    RequestOutputKind,
    StructuredOutputsParams,
)

from podllm.engine.structured.serving import constraint_failure
from podllm.jobs.engine_protocol import Delta
from podllm.jobs.sampling import Sampling
from podllm.system.strict_json import MINUS_INFINITY
from podllm.system.threads import compute

VLLM_FIELDS = frozenset(SamplingParams.__struct_fields__)

Logprobs = Mapping[int, Any]
"""One position's candidates: vLLM's `Logprob` by token id."""


def to_sampling_params(
    sampling: Sampling, model_defaults: Mapping[str, Any], *, stream: bool
) -> SamplingParams:
    given = {name: getattr(sampling, name) for name in sampling.model_fields_set & VLLM_FIELDS}
    fields = {name: value for name, value in model_defaults.items() if name in VLLM_FIELDS}
    fields |= {name: value for name, value in given.items() if value not in ([], {})}
    fields["stop_token_ids"] = [*sampling.stop_token_ids, *model_defaults.get("stop_token_ids", ())]
    if sampling.structured_outputs:
        fields["structured_outputs"] = StructuredOutputsParams(**sampling.structured_outputs)
    if sampling.repetition_detection:
        fields["repetition_detection"] = RepetitionDetectionParams(**sampling.repetition_detection)
    if sampling.logprob_token_ids:
        fields["logprob_token_ids"] = list(dict.fromkeys(sampling.logprob_token_ids))
        fields["logprobs"] = len(fields["logprob_token_ids"])
    kind = RequestOutputKind.DELTA if stream else RequestOutputKind.FINAL_ONLY
    return SamplingParams(**fields, output_kind=kind, skip_clone=True)


def to_delta(sample: Any, sampling: Sampling) -> Delta:
    token_ids = list(sample.token_ids)
    lists = {"token_ids": token_ids}
    if sampling.logprobs is not None:
        lists |= logprob_lists(token_ids, sample.logprobs or [], sampling)
    error = constraint_failure(sample) if sampling.structured_outputs else None
    return Delta(sample.index, sample.text, len(token_ids), lists, sample.finish_reason, error)


class WholeSamples:
    """Joins the steps of a request's samples."""

    def __init__(self) -> None:
        self._steps: defaultdict[int, list[Any]] = defaultdict(list)

    def add(self, step: Any) -> Any:
        """Return the whole sample if this step stops it, and None if it goes on or was cut off."""
        self._steps[step.index].append(step)
        if step.finish_reason != "stop":
            return None
        steps = self._steps.pop(step.index)
        token_ids = [token for one in steps for token in one.token_ids]
        return replace(step, text="".join(one.text for one in steps), token_ids=token_ids)


async def add_prompt_fields(delta: Delta, output: Any, sampling: Sampling) -> None:
    delta.cached_tokens = output.num_cached_tokens or 0
    if (stats := output.metrics) is not None and stats.first_token_latency:
        ago = time.time() - stats.arrival_time - stats.first_token_latency
        delta.first_token_at = time.monotonic() - ago
    if sampling.prompt_logprobs is not None and output.prompt_logprobs is not None:
        await compute(_add_prompt_logprobs, delta, output, sampling)


def _add_prompt_logprobs(delta: Delta, output: Any, sampling: Sampling) -> None:
    token_ids = list(output.prompt_token_ids)
    positions = list(zip(token_ids, output.prompt_logprobs, strict=True))
    delta.lists["prompt_token_ids"] = token_ids
    delta.lists["prompt_logprobs"] = [at and _finite(at[token].logprob) for token, at in positions]
    if count := sampling.prompt_logprobs:
        delta.lists["prompt_top_logprobs"] = [at and _top(at, count) for _, at in positions]


def logprob_lists(
    token_ids: list[int], positions: list[Logprobs], sampling: Sampling
) -> dict[str, list[Any]]:
    chosen = [_finite(at[token].logprob) for token, at in zip(token_ids, positions, strict=False)]
    lists: dict[str, list[Any]] = {"logprobs": chosen}
    if wanted := sampling.logprob_token_ids:
        lists["top_logprobs"] = [[_entry(token, at[token]) for token in wanted] for at in positions]
    elif sampling.logprobs:
        lists["top_logprobs"] = [_top(at, sampling.logprobs) for at in positions]
    return lists


def _top(candidates: Logprobs, count: int) -> list[dict[str, Any]]:
    ranked = sorted(candidates.items(), key=lambda candidate: -candidate[1].logprob)
    return [_entry(*candidate) for candidate in ranked[:count]]


def _entry(token_id: int, candidate: Any) -> dict[str, Any]:
    logprob = _finite(candidate.logprob)
    return {"token": candidate.decoded_token or "", "token_id": token_id, "logprob": logprob}


def _finite(logprob: float) -> float:
    return logprob if logprob > MINUS_INFINITY else MINUS_INFINITY
