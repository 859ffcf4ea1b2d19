"""Which back ends may take a constraint, in which order, and how each compiles it."""

import copy
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pkgutil import resolve_name
from typing import Any, NamedTuple

import llguidance
from vllm import SamplingParams
from vllm.utils.mistral import is_mistral_tokenizer
from vllm.v1.structured_output.backend_guidance import GuidanceBackend, serialize_guidance_grammar
from vllm.v1.structured_output.backend_types import StructuredOutputOptions
from vllm.v1.structured_output.request import get_structured_output_key
from vllm.v1.structured_output.utils import grammar_is_likely_lark

from podllm.engine.structured.budget import check_counted_properties, objects_in
from podllm.engine.structured.dialect import ReadDifferently, regex_as_lark
from podllm.engine.structured.matchers import BoundedBlanks, GuidanceMatcher, Matcher, VllmMatcher
from podllm.engine.structured.schemas import simplify

NewMatcher = Callable[[list[int]], Matcher]
"""A compiled constraint. It takes a sequence's stop tokens."""

_VLLM_BACKENDS = {
    "xgrammar": "vllm.v1.structured_output.backend_xgrammar:XgrammarBackend",
    "outlines": "vllm.v1.structured_output.backend_outlines:OutlinesBackend",
    "lm-format-enforcer": (
        "vllm.v1.structured_output.backend_lm_format_enforcer:LMFormatEnforcerBackend"
    ),
}
# The defaults refuse much that fits the budget, such as an object with 800 optional properties.
_GUIDANCE_LIMITS: dict[str, Any] = {
    "max_items_in_row": 1_000_000,
    "step_max_items": 10_000_000,
    "step_lexer_fuel": 20_000_000,
    "initial_lexer_fuel": 20_000_000,
}


class Candidate(NamedTuple):
    backend: str
    compile: Callable[[], NewMatcher]


class Backends:
    def __init__(self, config: Any, tokenizer: Any) -> None:
        self._config = config
        self._options = config.structured_outputs_config
        self._tokenizer = tokenizer
        self._suits_guidance = GuidanceBackend.is_tokenizer_supported(tokenizer)
        self._name = "xgrammar" if self._options.backend == "auto" else self._options.backend
        self.vocabulary: int = config.model_config.get_vocab_size()

    def load(self) -> None:
        """Read the vocabulary once, for all the processes forked later."""
        for name in ("_guidance_tokenizer", "_vllm_backend", "_markers", "_blanks"):
            with suppress(Exception):  # It is raised again, to the job that needs this back end.
                getattr(self, name)

    def candidates(self, constraint: Any) -> list[Candidate]:
        if constraint.choice == []:
            raise ValueError("choice cannot be an empty list")
        is_mistral_lark = self._is_mistral_lark(constraint)
        if constraint.json is not None:
            constraint = replace(constraint, json=_simplified(constraint.json))
        elif constraint.structural_tag:
            constraint = replace(constraint, structural_tag=_in_tag(constraint.structural_tag))
        elif is_mistral_lark:
            constraint = replace(constraint, grammar=_in_lark(constraint.grammar))
        candidates = self._in_order(constraint, is_mistral_lark)
        has_json = constraint.json or constraint.json_object or constraint.structural_tag
        if (has_json or is_mistral_lark) and self._name in ("xgrammar", "guidance"):
            return [Candidate(name, partial(self._bound_blanks, one)) for name, one in candidates]
        return candidates  # The other back ends bound white space themselves.

    def _in_order(self, constraint: Any, is_mistral_lark: bool) -> list[Candidate]:
        kind, text = get_structured_output_key(constraint)
        guidance = Candidate("guidance", lambda: self._with_guidance(self._serialize(kind, text)))
        other = Candidate(self._name, partial(self._with_vllm_backend, constraint))
        if self._options.backend == "guidance":
            return [guidance]
        if is_mistral_lark:
            # xgrammar lets a pattern match special tokens, which frees a tool's arguments.
            return [guidance] if "%json" in text else [guidance, other]
        if self._options.backend != "auto":
            return [other]
        if self._suits_guidance and not any(marker in text for marker in self._markers):
            if constraint.regex is not None:
                with suppress(ReadDifferently):
                    grammar = regex_as_lark(text)
                    return [Candidate("guidance", partial(self._with_guidance, grammar)), other]
            # Guidance's lexer is greedy, so in a grammar `[a-z]+ "ing"` may match nothing. It has
            # only the older format of structural tags.
            elif not (constraint.grammar or constraint.structural_tag):
                return [guidance, other]
        return [other, guidance]

    def _bound_blanks(self, compile_: Callable[[], NewMatcher]) -> NewMatcher:
        new_matcher, blanks = compile_(), self._blanks
        return lambda stops: BoundedBlanks(new_matcher(stops), blanks)

    @cached_property
    def _blanks(self) -> bytes:
        """The mask of the tokens that are all white space."""
        grammar = llguidance.grammar_from("regex", r"[ \t\r\n]+")
        return llguidance.LLMatcher(self._guidance_tokenizer, grammar).compute_bitmask()

    def _is_mistral_lark(self, constraint: Any) -> bool:
        tekken = is_mistral_tokenizer(self._tokenizer) and self._suits_guidance
        return bool(tekken and grammar_is_likely_lark(constraint.grammar))

    @cached_property
    def _markers(self) -> list[str]:
        """Tokens such as `<think>`. Guidance spells them out, and parsers look for the token."""
        return [text for text in self._tokenizer.get_added_vocab() if text.startswith(("<", "["))]

    def _serialize(self, kind: Any, text: str) -> str:
        options = self._options.disable_any_whitespace, self._options.disable_additional_properties
        return str(serialize_guidance_grammar(kind, text, *options))

    def _with_guidance(self, grammar: str) -> NewMatcher:
        tokenizer = self._guidance_tokenizer
        limits = llguidance.LLParserLimits(**_GUIDANCE_LIMITS, verbose_errors=False)
        first = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
        if first.is_error():
            raise ValueError(first.get_error())
        first.compute_bitmask()  # Each copy starts with the lexer states that this builds.
        return lambda stops: GuidanceMatcher(first.deep_copy(), tokenizer, stops)

    def _with_vllm_backend(self, constraint: Any) -> NewMatcher:
        options = copy.copy(self._options)
        options.backend = self._name
        params = SamplingParams(structured_outputs=constraint)
        params.verify(self._config.model_config, None, options, self._tokenizer)
        backend, key = self._vllm_backend, get_structured_output_key(params.structured_outputs)
        backend.compile_grammar(*key)  # Later calls find it in the back end's cache.
        return lambda stops: VllmMatcher(
            backend.compile_grammar(*key, stop_token_ids=set(stops)), backend.vocab_size
        )

    @cached_property
    def _vllm_backend(self) -> Any:
        backend = resolve_name(_VLLM_BACKENDS.get(self._name, _VLLM_BACKENDS["xgrammar"]))
        return backend(self._config, self._tokenizer, self.vocabulary)

    @cached_property
    def _guidance_tokenizer(self) -> Any:
        if self._suits_guidance:
            return GuidanceBackend(self._config, self._tokenizer, self.vocabulary).ll_tokenizer
        any_object = self._vllm_backend.compile_grammar(StructuredOutputOptions.JSON_OBJECT, "")
        tokens = any_object.ctx.tokenizer_info.decoded_vocab
        return llguidance.LLTokenizer(
            llguidance.TokenizerWrapper(_GreedyTokenizer(self._tokenizer, tokens))
        )


def _simplified(schema: Any) -> dict[str, Any]:
    simple = simplify(json.loads(schema) if isinstance(schema, str) else schema)
    check_counted_properties(simple)
    return simple or {"$comment": "Any value. vLLM takes an empty schema for none."}


def _in_tag(text: str) -> str:
    """Simplify the schemas in a structural tag of either format."""
    tag = json.loads(text)
    for node in objects_in(tag):
        match node:
            case {"type": "json_schema" | "qwen_xml_parameter", "json_schema": dict(schema)}:
                node["json_schema"] = _simplified(schema)
            case {"begin": str(), "schema": dict(schema)}:
                node["schema"] = _simplified(schema)
    for node in objects_in(tag):  # xgrammar has no Unicode classes, so validation holds these.
        if node.get("type") == "string" and r"\p{" in node.get("pattern", "").lower():
            del node["pattern"]
    return json.dumps(tag)


def _in_lark(grammar: str) -> str:
    """Simplify the schemas that follow `%json`."""
    done = ""
    while found := re.search(r'%json\s*(?=\{\s*")', grammar):
        schema, end = json.JSONDecoder().raw_decode(grammar, found.end())
        done += grammar[: found.end()] + json.dumps(_simplified(schema))
        grammar = grammar[end:]
    return done + grammar


class _GreedyTokenizer:
    """Stands in for a tokenizer that guidance cannot read, such as an older Mistral model's."""

    def __init__(self, tokenizer: Any, tokens: list[bytes]) -> None:
        self.tokens = tokens
        self.bos_token_id = tokenizer.bos_token_id
        self.eos_token_id = tokenizer.eos_token_id
        self.special_token_ids = special = list(tokenizer.all_special_ids)
        ordinary = set(range(len(tokens))).difference(special)
        self._ids = {tokens[token]: token for token in sorted(ordinary) if tokens[token]}
        self._longest = max(map(len, self._ids))

    def __call__(self, text: bytes) -> list[int]:
        found = []
        while text:
            starts = (text[:length] for length in range(self._longest, 0, -1))
            longest = next(start for start in starts if start in self._ids)
            found.append(self._ids[longest])
            text = text[len(longest) :]
        return found
