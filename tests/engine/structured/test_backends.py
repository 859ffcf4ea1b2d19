"""Whichever back end takes a constraint, it means the same."""

import json
import shutil

import pytest

from podllm import InvalidRequest
from tests.engine.structured.rig import MISTRAL_DATA, engine_config, open_rig, tokens_in

pytestmark = pytest.mark.engine

INTEGER = {"type": "integer"}
POINT = {"type": "object", "properties": {"x": INTEGER, "y": INTEGER}, "required": ["x"]}
TREE = {
    "$ref": "#/$defs/tree",
    "$defs": {
        "tree": {
            "title": "Tree",
            "type": "object",
            "properties": {"next": {"anyOf": [{"$ref": "#/$defs/tree"}, {"type": "null"}]}},
        }
    },
}
FIVES = {"type": "integer", "multipleOf": 5}
OLD_TAG = {"structures": [{"begin": "<f>", "schema": POINT, "end": "</f>"}], "triggers": ["<f"]}
CALL = {"begin": "<f>", "content": {"type": "json_schema", "json_schema": POINT}, "end": "</f>"}
NEW_TAG = {"type": "structural_tag", "format": {"type": "tag", **CALL}}
IN_TEXT = NEW_TAG | {"format": {"type": "triggered_tags", "triggers": ["<f"], "tags": [CALL]}}


def text_of(**keywords):
    return {"json": {"type": "string", **keywords}}


# The constraint, the first back end that would compile it, an allowed text and a refused one.
AS_XGRAMMAR = [
    ({"regex": r"\w+"}, "guidance", "cafe", "café"),
    ({"regex": r"\d\s\d"}, "guidance", "1 2", "1 ٣"),
    ({"regex": "^a.b/$"}, "guidance", "a\nb/", "ab/"),
    ({"regex": r"\<a\>"}, "guidance", "<a>", "a"),
    ({"regex": "[a&&b]"}, "xgrammar", "&", "c"),
    ({"regex": "<repo_name>[a-z]+"}, "xgrammar", "<repo_name>abc", "abc"),
    ({"choice": ["aye", 'n"ay\n', "é😀"]}, "guidance", "é😀", "ay"),
    ({"json_object": True}, "guidance", '{"a": [1, {"b": null}]}', "[]"),
    ({"json": POINT}, "guidance", '{"x": 1}', '{"x": 1, "z": 2}'),
    ({"json": json.dumps(TREE)}, "guidance", '{"next": {"next": null}}', '{"next": {"a": 1}}'),
    ({"json": {"type": "array", "items": POINT, "minItems": 1}}, "guidance", '[{"x": 1}]', "[]"),
    ({"json": INTEGER | {"minimum": 3, "maximum": 20}}, "guidance", "12", "21"),
    ({"json": {"enum": ["a", None]}}, "guidance", "null", '"b"'),
    (text_of(pattern="[a-z]+"), "guidance", '"A b"', '"A B"'),
    (text_of(pattern="^a|b$"), "guidance", '"ac"', '"ca"'),
    (text_of(pattern="^a$|^b$"), "guidance", '"b"', '"bb"'),
    (text_of(pattern=r"\d\$"), "guidance", '"1$"', '"1"'),
    (text_of(format="date"), "guidance", '"2024-02-28"', '"2024-13-01"'),
    (text_of(maxLength=3), "guidance", '"abc"', '"abcd"'),
    ({"json": {"properties": {"x": INTEGER}}}, "guidance", '{"x": 1}', "1"),
    ({"json": POINT | {"required": ["z"]}}, "guidance", '{"z": 1}', '{"x": 1}'),
    ({"json": {"type": "array", "prefixItems": [INTEGER]}}, "guidance", "[1]", "[1, 2]"),
    ({"json": {"oneOf": [INTEGER, {"type": "number"}]}}, "guidance", "1.5", "null"),
    ({"json": {"type": "object", "patternProperties": {"^a$": {}}}}, "guidance", "{}", '{"b": 1}'),
    (
        {"grammar": 'root ::= w "ing" e\nw ::= [a-z]+\ne ::= "." | e "!"'},
        "xgrammar",
        "going.",
        "go",
    ),
    ({"grammar": 'start: WORD "ing"\nWORD: /[a-z]+/'}, "xgrammar", "going", "go"),
    ({"structural_tag": json.dumps(OLD_TAG)}, "xgrammar", 'So <f>{"x": 1}</f>', "<f>{}</f>"),
    ({"structural_tag": json.dumps(NEW_TAG)}, "guidance", '<f>{"x": 1}</f>', "<f>{}</f>"),
    ({"structural_tag": json.dumps(IN_TEXT)}, "xgrammar", 'So <f>{"x": 1}</f>', "<f>{}</f>"),
]


@pytest.mark.parametrize(("fields", "first", "good", "bad"), AS_XGRAMMAR)
async def test_a_constraint_means_what_it_does_to_xgrammar(
    auto, xgrammar, tokenizer, fields, first, good, bad
):
    from vllm.sampling_params import StructuredOutputsParams

    from podllm.engine.structured.backends import Backends

    backends = Backends(engine_config(tokenizer), tokenizer)
    assert backends.candidates(StructuredOutputsParams(**fields))[0].backend == first
    for rig in (xgrammar, auto):
        assert await rig.allows(fields, good)
        assert not await rig.allows(fields, bad)


async def test_short_choices_get_xgrammars_masks_with_no_process(auto, xgrammar):
    fields = {"choice": ["yes", "yes, and no", " Yes", "not at all", "é😀", "1\n2"]}
    pool = auto.pool()
    with auto.new_processes() as started:
        async with pool.compiled(fields) as path:
            for seed in range(12):
                answer = (await auto.usual_batch.add(path)).ramble(seed, most=40)
                assert auto.tokenizer.decode(answer[:-1]) in fields["choice"]
                ours = await auto.usual_batch.add(path)
                async with xgrammar.sequence(fields) as theirs:
                    for token in answer:
                        assert ours.allowed() == theirs.allowed()
                        assert (ours.takes([token]), theirs.takes([token])) == (True, True)
        assert started() == []


async def test_a_long_list_of_choices_is_followed_too(auto):
    fields = {"choice": [f"label {number}" for number in range(500)]}
    assert await auto.allows(fields, "label 499")
    assert not await auto.allows(fields, "label 500")


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"json": FIVES}, "15", "16"),
        (text_of(pattern="[0-9]", minLength=3, maxLength=4), '"ab1"', '"ab123"'),
        ({"json": POINT | {"patternProperties": {"^z": INTEGER}}}, '{"x": 1}', '{"x": 1, "z": ""}'),
    ],
)
async def test_what_xgrammar_refuses_is_answered(auto, xgrammar, fields, good, bad):
    assert await auto.allows(fields, good)
    assert not await auto.allows(fields, bad)
    with pytest.raises(InvalidRequest, match="not supported by xgrammar"):
        await xgrammar.allows(fields, good)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"regex": "("}, "guidance: .*regex.*; xgrammar: .*regex"),
        ({"json": {"type": "string", "enum": [1]}}, "no value fits"),
        ({"json": {"type": "object", "required": True}}, "wrong kind of value"),
        ({"json": {"$ref": "#"}}, "leads back to itself"),
        ({"json": "{oops"}, "property name"),
        ({"choice": []}, "empty list"),
    ],
)
async def test_what_no_back_end_takes_is_refused_with_the_cause(auto, fields, cause):
    with pytest.raises(InvalidRequest, match=f"(?s){cause}"):
        await auto.allows(fields, "")


async def test_any_stop_token_may_end_an_answer_but_none_may_cut_it(auto, xgrammar, tokenizer):
    stop = tokenizer.convert_tokens_to_ids("<|endoftext|>")
    for rig in (auto, xgrammar):
        async with rig.sequence({"regex": "a.*"}, stop_tokens=[stop]) as sequence:
            assert not sequence.takes([stop])
            assert sequence.takes("a")
            assert sequence.takes([stop])
            assert sequence.grammar.is_terminated()


async def test_a_draft_is_walked_and_taken_back(auto, xgrammar, tokenizer):
    for rig in (auto, xgrammar):
        async with rig.sequence({"regex": "[0-9]{2}[1-3]?"}) as sequence:
            one, two, three, nine, eos = *sequence.encode("1239"), tokenizer.eos_token_id
            grammar, digits = sequence.grammar, sequence.allowed()
            assert grammar.validate_tokens([one, two, one, eos, one]) == [one, two, one, eos]
            assert grammar.validate_tokens(sequence.encode("a")) == []
            (masks,) = rig.usual_batch.masks([sequence], [one, two, nine, one])
            third = [eos, one, two, three]
            assert list(map(tokens_in, masks)) == [digits, digits, third, [eos], [eos]]
            assert grammar.accept_tokens("", [one, nine])
            (masks,) = rig.usual_batch.masks([sequence], [two, eos])
            assert list(map(tokens_in, masks[:2])) == [third, [eos]]
            assert not grammar.accept_tokens("", [nine])
            assert grammar.accept_tokens("", [two, eos])
            assert grammar.is_terminated()


@pytest.mark.parametrize(
    ("options", "good", "bad"),
    [
        ({"at_least_one": True}, [1, 3], [0]),
        ({"at_least_one": True, "stop_after_first": True}, [1], [0, 2]),
        ({}, [0, 2], []),
    ],
)
async def test_tool_calls_are_followed_in_the_engine(auto, xgrammar, options, good, bad):
    marked = CALL | {"begin": "<repo_name>\n{'é", "end": "}\n<file_sep>"}
    calls = {"type": "tags_with_separator", "tags": [CALL, marked], "separator": ";", **options}
    fields = {"structural_tag": json.dumps({"type": "structural_tag", "format": calls})}
    made = ['<repo_name>\n{\'é{"x": 1}}\n<file_sep>', *['<f>{"x": 2}</f>'] * 2]
    for rig in (auto, xgrammar):
        for count in (*good, *bad):
            assert await rig.allows(fields, ";".join(made[:count])) == (count in good)
    async with auto.sequence(fields) as sequence:
        auto.usual_batch.masks([sequence], sequence.encode(made[0])[:4])
        assert sequence.takes(made[0])
        assert not sequence.grammar.is_in_pool


@pytest.mark.parametrize("backend", ["guidance", "outlines"])
async def test_the_operators_back_end_is_the_only_one(tokenizer, backend):
    with open_rig(tokenizer, backend=backend) as rig:
        assert await rig.allows({"regex": "[a-c]{2}"}, "ab")
        assert not await rig.allows({"regex": "[a-c]{2}"}, "ad")
        with pytest.raises(InvalidRequest, match=f"cannot be used. {backend}: "):
            await rig.allows({"structural_tag": json.dumps(NEW_TAG)}, "")


async def test_a_tokenizer_that_guidance_cannot_read_still_gets_every_schema(tmp_path):
    from vllm.tokenizers import get_tokenizer

    source = MISTRAL_DATA / "mistral_instruct_tokenizer_240323.model.v3"
    shutil.copyfile(source, tmp_path / "tokenizer.model.v3")
    tokenizer = get_tokenizer(str(tmp_path), tokenizer_mode="mistral")
    schema = {"type": "object", "properties": {"prix é": FIVES}, "required": ["prix é"]}
    with open_rig(tokenizer) as rig:
        assert await rig.allows({"regex": " (one|two)"}, "two")
        async with rig.sequence({"json": schema | {"additionalProperties": False}}) as sequence:
            text = tokenizer.decode(sequence.ramble(seed=1, most=300), skip_special_tokens=True)
    assert json.loads(text)["prix é"] % 5 == 0
