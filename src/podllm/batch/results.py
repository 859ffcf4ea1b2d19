"""A row's result. Its fields are a stored format, described in docs/batch.md."""

from dataclasses import dataclass, field
from typing import Any

from podllm.batch.reading.row import Row
from podllm.client.results import Answer, Usage, no_usage
from podllm.fields.casts import FLAG

_TOKEN_FIELDS = ("token_ids", "logprobs", "top_logprobs")
_PARSED_FIELDS = ("parsed", "reasoning", "content", "tool_calls", "turn_outputs")
PER_SAMPLE_FIELDS = ("output", "finish_reason", *_TOKEN_FIELDS, *_PARSED_FIELDS)
PER_ROW_EXTRAS = ("prompt_token_ids", "prompt_logprobs", "prompt_top_logprobs")


@dataclass(frozen=True, slots=True)
class Result:
    index: int
    """The row's position in this run."""
    body: dict[str, Any]
    """What the output holds for the row."""
    failed: bool
    usage: Usage = field(default_factory=no_usage)
    """The tokens that it cost, even if it failed."""
    was_sent: bool = True


def to_result(row: Row, job: dict[str, Any], answer: Answer, embeds: bool) -> Result:
    if row.is_request:
        return _request_result(row, answer)
    if answer.error:
        fields = answer.error.body()
    else:
        fields = {"embedding": answer.choices[0]} if embeds else _generated_fields(job, answer)
    metadata = {} if row.metadata == {} else {"metadata": row.metadata}
    body = {"index": row.index, "id": row.id, "input": row.input, **fields, **metadata}
    return Result(row.position, body, bool(answer.error), answer.usage, not row.problem)


def _generated_fields(job: dict[str, Any], answer: Answer) -> dict[str, Any]:
    choices, asked = answer.choices, {**job, **job.get("sampling_params", {})}
    decoded = FLAG.read("detokenize", asked.get("detokenize", True))
    with_token_ids = FLAG.read("return_token_ids", asked.get("return_token_ids", False))
    fields = {
        "output": [choice["text" if decoded else "token_ids"] for choice in choices],
        "finish_reason": [choice["finish_reason"] for choice in choices],
        "usage": answer.usage,
    }
    with_tokens = with_token_ids or choices[0].get("logprobs") is not None
    for name in (*(_TOKEN_FIELDS if with_tokens else ()), *_PARSED_FIELDS):
        if any(name in choice for choice in choices):
            fields[name] = [choice.get(name) for choice in choices]
    return fields | {name: choices[0][name] for name in PER_ROW_EXTRAS if name in choices[0]}


def _request_result(row: Row, answer: Answer) -> Result:
    """Make a line of OpenAI's batch output."""
    error = answer.error
    status, body = (error.code, error.body()) if error else (200, answer.choices[0])
    line = {
        "id": f"batch_req_{row.index}",
        "custom_id": row.id,
        "response": {"status_code": status, "request_id": f"req_{row.index}", "body": body},
        "error": error and {"code": error.type, "message": error.message},
    }
    usage = (body.get("usage") if isinstance(body, dict) else None) or {}
    tokens = {
        "input": usage.get("prompt_tokens") or usage.get("input_tokens") or 0,
        "output": usage.get("completion_tokens") or usage.get("output_tokens") or 0,
    }
    return Result(row.position, line, bool(error), tokens, not row.problem)
