"""The type table: every sampling parameter of a native job. docs/jobs.md is generated from it."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from podllm.errors import InvalidRequest
from podllm.fields import casts
from podllm.fields.casts import FLAG, OBJECT, TEXT, TOKEN_IDS, Cast, list_of, number, whole
from podllm.fields.names import Fields, unknown_name
from podllm.jobs.structured import SPELLINGS, read_constraint

MAX_STOP_STRINGS = 64

_COUNT = whole(1)
_NATURAL = whole(0)
_PENALTY = number(-2, 2)


def _to_stop(value: Any) -> list[str]:
    # Forms and clients send an empty text for "no stop string".
    items = value if isinstance(value, list | tuple) else [value]
    return list(list_of(TEXT, "", MAX_STOP_STRINGS).convert([s for s in items if s != ""]))


def _to_logit_bias(value: Any) -> dict[int, float]:
    bias = number(-100, 100).convert
    return {casts.TOKEN_ID.convert(key): bias(by) for key, by in casts.to_object(value).items()}


def _to_truncation(value: Any) -> int:
    count: int = whole(-1).convert(value)
    casts.expect(count != 0)
    return count


def _to_repetition_detection(value: Any) -> dict[str, int]:
    fields = casts.to_object(value)
    casts.expect(fields.keys() <= {"max_pattern_size", "min_pattern_size", "min_count"})
    return {name: _NATURAL.convert(size) for name, size in fields.items()}


_STOP = Cast(f"a text, or a list of at most {MAX_STOP_STRINGS} texts", _to_stop)
_LOGIT_BIAS = Cast("an object from token ids to numbers from -100 to 100", _to_logit_bias)
_TRUNCATION = Cast("a whole number of at least 1, or -1", _to_truncation)
_SEED = whole(wanted="a whole number that fits 64 bits")
_WORDS = list_of(TEXT, "a text, or a list of texts")
_REPETITION = Cast(
    "an object with the whole numbers max_pattern_size, min_pattern_size and min_count",
    _to_repetition_detection,
)


def _field(default: Any, meaning: str) -> Any:
    return Field(default=default, description=meaning)


class Sampling(BaseModel):
    """How to generate. A field left unset takes the model's own default, where it has one."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    max_tokens: Annotated[
        int | None, whole(0, wanted="a whole number of at least 1 (or 0, with prompt_logprobs)")
    ] = _field(None, "The longest answer. Unset, it is `DEFAULT_MAX_TOKENS`.")
    min_tokens: Annotated[int, _NATURAL] = _field(0, "Tokens before which nothing ends the answer.")
    n: Annotated[int, _COUNT] = _field(1, "Samples per prompt.")
    temperature: Annotated[float, number(0, 2)] = _field(1.0, "0 is greedy.")
    top_p: Annotated[float, number(0, 1, above=True)] = _field(
        1.0, "Sample from the likeliest tokens that together have this probability."
    )
    top_k: Annotated[int, whole(-1)] = _field(0, "Sample from this many tokens; 0 or -1 is all.")
    min_p: Annotated[float, number(0, 1)] = _field(
        0.0, "Drop tokens less likely than this share of the likeliest."
    )
    seed: Annotated[int | None, _SEED] = _field(None, "Makes sampling repeatable.")
    presence_penalty: Annotated[float, _PENALTY] = _field(0.0, "Penalises tokens already used.")
    frequency_penalty: Annotated[float, _PENALTY] = _field(0.0, "The same, per use.")
    repetition_penalty: Annotated[float, number(0.01, 100)] = _field(
        1.0, "Above 1, penalises the tokens of the prompt and of the answer so far."
    )
    repetition_detection: Annotated[dict[str, int] | None, _REPETITION] = _field(
        None, "End an answer that has begun to loop."
    )
    stop: Annotated[list[str], _STOP] = _field([], "Texts that end the answer.")
    stop_token_ids: Annotated[list[int], TOKEN_IDS] = _field([], "Tokens that end the answer.")
    include_stop_str_in_output: Annotated[bool, FLAG] = _field(False, "Keep the stop text.")
    ignore_eos: Annotated[bool, FLAG] = _field(False, "Go on past the model's end token.")
    logit_bias: Annotated[dict[int, float], _LOGIT_BIAS] = _field({}, "Added to those logits.")
    allowed_token_ids: Annotated[list[int], TOKEN_IDS] = _field([], "Generate only these tokens.")
    bad_words: Annotated[list[str], _WORDS] = _field([], "Never generate these.")
    structured_outputs: Annotated[dict[str, Any] | None, OBJECT] = _field(
        None, "One of `json`, `regex`, `choice`, `grammar`, `json_object` or `structural_tag`."
    )
    thinking_token_budget: Annotated[int, whole(-1)] = _field(
        -1, "The most tokens of reasoning; -1 is no limit. Needs `REASONING_PARSER`."
    )
    logprobs: Annotated[int | None, _NATURAL] = _field(
        None, "Return each token's logprob, and those of this many likeliest tokens."
    )
    logprob_token_ids: Annotated[list[int], TOKEN_IDS] = _field(
        [], "List these tokens in `top_logprobs`, not the likeliest. Needs vLLM's V2 runner."
    )
    prompt_logprobs: Annotated[int | None, _NATURAL] = _field(None, "`logprobs`, for the prompt.")
    detokenize: Annotated[bool, FLAG] = _field(True, "False returns token ids and no text.")
    skip_special_tokens: Annotated[bool, FLAG] = _field(True, "Leave them out of the text.")
    spaces_between_special_tokens: Annotated[bool, FLAG] = _field(True, "Where they are kept.")
    truncate_prompt_tokens: Annotated[int | None, _TRUNCATION] = _field(
        None, "Keep only the prompt's last tokens; -1 keeps as many as leave room for the answer."
    )
    best_of: Annotated[int | None, _COUNT] = _field(
        None, "Generate this many samples, or beams, and return the `n` likeliest."
    )
    use_beam_search: Annotated[bool, FLAG] = _field(False, "Search instead of sampling.")
    length_penalty: Annotated[float, number(-10, 10)] = _field(
        1.0, "A beam's score is its logprob divided by its length to this power."
    )
    early_stopping: Annotated[bool, FLAG] = _field(
        False, "End a beam search as soon as enough beams have ended."
    )
    watermarking: Annotated[bool | None, FLAG] = _field(
        None, "Whether to apply the engine's watermark, where it has one."
    )
    cache_salt: Annotated[str | None, TEXT] = _field(
        None, "Share [cached prompts](security.md) only with jobs that have the same salt."
    )
    extra_args: Annotated[dict[str, Any], OBJECT] = _field(
        {}, "Values for the operator's custom logits processors."
    )

    @property
    def width(self) -> int:
        """Sequences generated per prompt."""
        return self.best_of or self.n

    def asked(self) -> dict[str, Any]:
        """The fields that are not at their neutral value."""
        given = {name: getattr(self, name) for name in self.model_fields_set}
        if given.get("top_k") == -1:
            del given["top_k"]
        return {name: value for name, value in given.items() if value != _NEUTRAL[name]}


_NEUTRAL = {name: field.default for name, field in Sampling.model_fields.items()}
CASTS: dict[str, Cast] = {name: field.metadata[0] for name, field in Sampling.model_fields.items()}

OTHER_NAMES = {
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
    "sample_num": "n",
    "num_output_sequences": "n",
    "num_return_sequences": "n",
    "stop_str": "stop",
    "eos_token_id": "stop_token_ids",
    "additional_stop_token_ids": "stop_token_ids",
    "random_seed": "seed",
}
SAMPLING_NAMES = frozenset({*CASTS, *OTHER_NAMES, *SPELLINGS, "do_sample", "top_logprobs"})

_BEAM_ONLY = {"length_penalty", "early_stopping"}
_BEAM_FIELDS = _BEAM_ONLY | {
    *("use_beam_search", "n", "best_of", "max_tokens", "ignore_eos", "logprobs"),
    *("detokenize", "skip_special_tokens", "truncate_prompt_tokens", "cache_salt"),
}


def read_sampling(*sources: Mapping[str, Any]) -> Sampling:
    """Read parameters, under any of their names, from the places where a job gave them."""
    sampling, typed = _cast_all(sources)
    _check_together(sampling, typed)
    return sampling


def is_neutral(name: str, value: Any) -> bool:
    """Whether a parameter with this value is the same as leaving it out."""
    return not _cast_all([{name: value}])[0].asked()


def _cast_all(sources: Iterable[Mapping[str, Any]]) -> tuple[Sampling, Mapping[str, str]]:
    """Return the parameters, and the name under which each was given."""
    given = Fields()
    for source in sources:
        for name, value in source.items():
            if name not in SAMPLING_NAMES:
                raise unknown_name(name, SAMPLING_NAMES, "sampling_params")
            if value is not None:
                given.add(name, _cast(name, value), name)
    fields = _resolve_names(given.values)
    return casts.read_model(Sampling, fields.values, fields.typed), fields.typed


def _cast(name: str, value: Any) -> Any:
    if name in SPELLINGS:
        return read_constraint(name, value)
    if name == "do_sample":
        return FLAG.read(name, value)
    if name.endswith("logprobs") and name != "top_logprobs" and _is_word_flag(value):
        return 0 if FLAG.read(name, value) else None
    cast = _NATURAL if name == "top_logprobs" else CASTS[OTHER_NAMES.get(name, name)]
    return cast.read(name, value)


def _is_word_flag(value: Any) -> bool:
    return isinstance(value, bool | str) and str(value).strip().lower() in ("true", "false")


def _resolve_names(given: dict[str, Any]) -> Fields:
    fields = Fields()
    if (top := given.pop("top_logprobs", None)) is not None:
        if "logprobs" in given and given["logprobs"] is None and top:
            raise InvalidRequest("top_logprobs needs logprobs to be true", "top_logprobs")
        if top:
            fields.add("logprobs", top, "top_logprobs")
            given["logprobs"] = given.get("logprobs") or None  # A count of its own must agree.
    # Transformers' meaning: without sampling, the temperature plays no part.
    if given.pop("do_sample", True) is False:
        given["temperature"] = 0.0
    # Each of these adds to the tokens that end an answer, so they cannot disagree.
    if stop_names := [name for name in given if OTHER_NAMES.get(name, name) == "stop_token_ids"]:
        token_ids = [token_id for name in stop_names for token_id in given.pop(name)]
        fields.add("stop_token_ids", token_ids, stop_names[0])
    for typed, value in given.items():
        if value is not None:
            name = "structured_outputs" if typed in SPELLINGS else OTHER_NAMES.get(typed, typed)
            fields.add(name, value, typed)
    return fields


def _check_together(sampling: Sampling, typed: Mapping[str, str]) -> None:
    def refuse(names: Iterable[str], why: str) -> None:
        if names := sorted(typed[name] for name in names):
            raise InvalidRequest(f"{', '.join(names)} {why}", names[0])

    asked = sampling.asked()
    if sampling.max_tokens == 0 and sampling.prompt_logprobs is None:
        refuse(["max_tokens"], f"must be {CASTS['max_tokens'].wanted}, got 0")
    if sampling.max_tokens is not None and sampling.min_tokens > sampling.max_tokens:
        limit = sampling.max_tokens
        refuse(["min_tokens"], f"must be at most max_tokens ({limit}), got {sampling.min_tokens}")
    if sampling.width < sampling.n:
        refuse(["best_of"], f"must be at least n ({sampling.n}), got {sampling.best_of}")
    if sampling.stop and not sampling.detokenize:
        refuse(["stop"], "needs text, so it cannot go with detokenize: false")
    if sampling.logprob_token_ids and sampling.logprobs:
        refuse(["logprob_token_ids"], "replaces the likeliest tokens, so leave logprobs at 0")
    if sampling.use_beam_search:
        if sampling.temperature == 0:
            del asked["temperature"]
        refuse(asked.keys() - _BEAM_FIELDS, "cannot be applied in a beam search")
    else:
        refuse(asked.keys() & _BEAM_ONLY, "applies only with use_beam_search")
