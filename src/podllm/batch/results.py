"""A row's result. Its fields are a stored format, described in docs/batch.md."""

from dataclasses import dataclass
from typing import Any

from podllm.batch.reading.records import Row
from podllm.client.results import Answer
from podllm.errors import PodllmError

PER_SAMPLE_EXTRAS = ("token_ids", "logprobs", "top_logprobs")
PER_ROW_EXTRAS = ("prompt_token_ids", "prompt_logprobs", "prompt_top_logprobs")


@dataclass(frozen=True, slots=True)
class Result:
    index: int
    body: dict[str, Any]
    """What the output holds for the row."""
    failed: bool
    output_tokens: int = 0


def native_result(row: Row, answer: Answer, *, decoded: bool, with_token_ids: bool) -> Result:
    choices = answer.choices
    fields = {
        "output": [choice["text" if decoded else "token_ids"] for choice in choices],
        "finish_reason": [choice["finish_reason"] for choice in choices],
        "usage": answer.usage,
    }
    if with_token_ids or choices[0].get("logprobs") is not None:
        given = [name for name in PER_SAMPLE_EXTRAS if choices[0].get(name) is not None]
        fields |= {name: [choice[name] for choice in choices] for name in given}
    fields |= {name: choices[0][name] for name in PER_ROW_EXTRAS if name in choices[0]}
    return Result(row.index, _native_body(row, fields), False, answer.usage["output"])


def request_result(row: Row, body: Any) -> Result:
    usage = (body.get("usage") if isinstance(body, dict) else None) or {}
    tokens = usage.get("completion_tokens") or usage.get("output_tokens") or 0
    return Result(row.index, _request_body(row, 200, body, None), False, tokens)


def failed_result(row: Row, error: PodllmError) -> Result:
    if not row.is_request:
        return Result(row.index, _native_body(row, error.body()), True)
    summary = {"code": error.type, "message": error.message}
    return Result(row.index, _request_body(row, error.code, error.body(), summary), True)


def _native_body(row: Row, fields: dict[str, Any]) -> dict[str, Any]:
    metadata = {} if row.metadata == {} else {"metadata": row.metadata}
    return {"index": row.index, "id": row.id, "input": row.input, **fields, **metadata}


def _request_body(row: Row, status: int, body: Any, error: Any) -> dict[str, Any]:
    response = {"status_code": status, "request_id": f"req_{row.index}", "body": body}
    return {
        "id": f"batch_req_{row.index}",
        "custom_id": row.id,
        "response": response,
        "error": error,
    }
