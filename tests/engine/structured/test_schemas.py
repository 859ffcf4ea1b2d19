"""A schema means what the standard says, and what a grammar leaves out is checked afterwards."""

import asyncio
import json
import socket

import pytest

from podllm import InvalidRequest
from tests.engine.structured.everyday import EVERYDAY

pytestmark = pytest.mark.engine

TEXT, INTEGER = {"type": "string"}, {"type": "integer"}
PAIR = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}}
EITHER = [{"required": ["a"]}, {"required": ["b"]}]
BASE = {"$ref": "#/$defs/pair", "$defs": {"pair": PAIR}}


def in_tag(schema):
    """As most models' tool calls have it."""
    content = {"type": "json_schema", "json_schema": schema}
    tag = {"type": "tag", "begin": "<f>", "content": content, "end": "</f>"}
    return {"structural_tag": json.dumps({"type": "structural_tag", "format": tag})}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (TEXT | {"pattern": "^[A-Z]"}, ["P", "Paris, 2"], ["paris"]),
        (TEXT | {"pattern": "[0-9]"}, ["a1b"], ["ab"]),
        (TEXT | {"pattern": "^a|b$"}, ["ac", "cb"], ["ca", "bc"]),
        (TEXT | {"pattern": r"^(?!(x|y))[(|]\$$"}, ["|$"], ["|$a"]),
        (PAIR | {"anyOf": EITHER}, [{"b": 1}, {"a": 1, "b": 2}], [{}, "a", {"a": 1, "c": 1}]),
        (PAIR | {"oneOf": EITHER}, [{"a": 1}, {"b": 1}], [True, {"a": 1, "b": 2}]),
        (PAIR | {"required": ["c"]}, [{"a": 1, "c": []}], [{"a": 1}]),
        (PAIR | {"additionalProperties": TEXT}, [{"a": 1, "z": ""}], [{"a": 1, "z": 1}]),
        (BASE | {"required": ["b"]}, [{"b": 1}], [{"a": 1}]),
        (BASE | {"properties": {"a": {"minimum": 5}}}, [{"a": 5}], [{"a": 4}, {"a": 5.5}]),
        ({"allOf": [TEXT, {"enum": ["a", 1]}]}, ["a"], [1]),
        ({"type": "object"}, [{"any": [1]}], [[]]),
    ],
)
async def test_every_back_end_reads_a_schema_as_the_standard_does(
    auto, xgrammar, schema, good, bad
):
    for value in (*good, *bad):
        text, fits = json.dumps(value), any(value is one for one in good)
        assert await auto.allows({"json": schema}, text) == fits, text
        assert await xgrammar.allows({"json": schema}, text) == fits, text
        assert await auto.allows(in_tag(schema), f"<f>{text}</f>") == fits, text
        assert await xgrammar.allows(in_tag(schema), f"<f>{text}</f>") == fits, text


@pytest.mark.parametrize(("schema", "value"), EVERYDAY)
async def test_what_pydantic_and_zod_write_is_answered(auto, xgrammar, schema, value):
    text = json.dumps(value, ensure_ascii=False)
    assert await auto.allows({"json": schema}, text)
    for rig in (auto, xgrammar):
        assert await rig.allows(in_tag(schema), f"<f>{text}</f>")
    assert await auto.usual_pool.validate({"json": schema}, text) is None


@pytest.mark.parametrize("fields", [{"json": PAIR}, {"json_object": True}, in_tag(PAIR)])
async def test_a_run_of_white_space_ends(auto, xgrammar, fields):
    for rig in (auto, xgrammar):
        async with rig.sequence(fields) as sequence:
            line = sequence.encode("\n")
            assert sequence.takes("<f>{" if "structural_tag" in fields else "{")
            rig.usual_batch.masks([sequence], line * 4)  # A draft is taken back.
            assert sequence.takes(line * 8)
            assert not sequence.takes(line)
            assert sequence.takes('"a":')
            assert sequence.takes(line * 8)


@pytest.mark.parametrize(
    ("constraint", "text", "fault"),
    [
        ({"json": {"items": {"not": {"const": 2}}}}, "[1, 2]", "does not fit its schema at $[1]"),
        ({"json": {"uniqueItems": True}}, "[1, 1]", "non-unique"),
        ({"json": {"multipleOf": 0.01}}, "0.075", "not a multiple"),
        ({"json": {"minimum": 0, "exclusiveMinimum": True}}, "0", "minimum of 0"),
        ({"json": PAIR}, '{"a": 1', "is not whole JSON"),
        (in_tag({"not": {"const": 2}}), "<f>2</f>", "does not fit"),
    ],
)
async def test_validation_names_the_fault(auto, constraint, text, fault):
    assert fault in await auto.usual_pool.validate(constraint, text)


async def test_a_pattern_that_backtracks_for_ever_fails_only_its_answer(auto):
    pool, endless = auto.pool(validate_seconds=0.2), "^(a|aa)+(?=b)"
    for schema, bad, good in (
        ({"pattern": endless}, "a" * 99, "ab"),
        ({"patternProperties": {endless: {}}}, {"a" * 99: 1}, {"ab": 1}),
    ):
        checks = (pool.validate({"json": schema}, json.dumps(one)) for one in (bad, good))
        slow, quick = await asyncio.gather(*checks)
        assert "took over 0.2 s" in slow
        assert quick is None


async def test_a_ref_is_never_fetched(auto):
    with socket.create_server(("127.0.0.1", 0)) as server:
        ref = {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"}
        with pytest.raises(InvalidRequest, match="none is fetched"):
            await auto.allows({"json": ref}, "1")
        assert "could not be checked" in await auto.usual_pool.validate({"json": {"not": ref}}, "1")
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
