"""Which back ends may take a constraint, in which order, and how each compiles it."""

import copy
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pkgutil import resolve_name
from typing import Any

import llguidance
import xgrammar
from vllm import SamplingParams
from vllm.utils.mistral import is_mistral_tokenizer
from vllm.v1.structured_output.backend_guidance import GuidanceBackend, serialize_guidance_grammar
from vllm.v1.structured_output.backend_types import StructuredOutputOptions
from vllm.v1.structured_output.backend_xgrammar import XgrammarGrammar
from vllm.v1.structured_output.request import get_structured_output_key
from vllm.v1.structured_output.utils import grammar_is_likely_lark

from podllm.engine.structured.budget import check_counted_properties, objects_in
from podllm.engine.structured.choices import LONGEST_LIST, ChoiceMatcher, Spellings
from podllm.engine.structured.dialect import ReadDifferently, regex_as_lark
from podllm.engine.structured.matchers import (
    BoundedBlanks,
    GuidanceMatcher,
    Matcher,
    VllmMatcher,
    mask_words,
)
from podllm.engine.structured.schemas import simplify
from podllm.engine.structured.tags import tag_as_lark

NewMatcher = Callable[[frozenset[int]], Matcher]
"""A loaded constraint. It takes a sequence's stop tokens."""

_VLLM_BACKENDS = {
    "xgrammar": "vllm.v1.structured_output.backend_xgrammar:XgrammarBackend",
    "outlines": "vllm.v1.structured_output.backend_outlines:OutlinesBackend",
    "lm-format-enforcer": (
        "vllm.v1.structured_output.backend_lm_format_enforcer:LMFormatEnforcerBackend"
    ),
}
# As under xgrammar, any tokens may spell fixed text. To force the usual ones doubles a mask's cost.
_ANY_TOKENS = '%llguidance {"no_forcing": true}\n'
# Guidance's default limits hold a token to some milliseconds. A lexer state takes up to 2 kB.
ENGINE_LIMITS = {"max_lexer_states": 20_000}
# The defaults refuse much that fits the budget, such as an object with 800 optional properties.
_POOL_LIMITS = {
    "max_items_in_row": 1_000_000,
    "step_max_items": 10_000_000,
    "step_lexer_fuel": 20_000_000,
    "initial_lexer_fuel": 20_000_000,
}


@dataclass(frozen=True)
class Candidate:
    backend: str
    compile: Callable[[], Any]
    """Returns what the back end can load in another process."""
    is_bounded: bool = False
    """Whether guidance's limits bound its tokens. They do not bound an ambiguous grammar's."""
    has_json: bool = False


@dataclass(frozen=True)
class Compiled:
    backend: str
    source: Any
    has_json: bool
    fits_engine: bool = False
    loads_slowly: bool = False
    first_mask: bytes = b""


class Backends:
    def __init__(self, config: Any, tokenizer: Any) -> None:
        self._config = config
        self._options = config.structured_outputs_config
        self._tokenizer = tokenizer
        self._suits_guidance = GuidanceBackend.is_tokenizer_supported(tokenizer)
        self._name = "xgrammar" if self._options.backend == "auto" else self._options.backend
        self._vocabulary: int = config.model_config.get_vocab_size()
        self.mask_bytes = 4 * mask_words(self._vocabulary)

    def warm_up(self) -> None:
        """Read the vocabulary once, for all the processes forked later."""
        for name in ("_guidance_tokenizer", "_vllm_backend", "_markers", "_blanks"):
            with suppress(Exception):  # It is raised again, to the job that needs this back end.
                getattr(self, name)

    def short_choices(self, choices: list[str] | None) -> Compiled | None:
        """Return a list of choices that needs no compiling, and so no process of the pool."""
        if not choices or self._options.backend != "auto" or not self._suits_guidance:
            return None
        text = "\n".join(choices)
        if len(text) > LONGEST_LIST or any(marker in text for marker in self._markers):
            return None
        return Compiled("choices", [one.encode() for one in choices], False, fits_engine=True)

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
            return [replace(one, has_json=True) for one in candidates]
        return candidates  # The other back ends bound white space themselves.

    def load(self, compiled: Compiled, limits: dict[str, Any] = _POOL_LIMITS) -> NewMatcher:
        if compiled.backend == "choices":
            return partial(ChoiceMatcher, compiled.source, self._spellings)
        if compiled.backend == "guidance":
            new_matcher = self._load_for_guidance(compiled.source, limits)
        else:
            new_matcher = self._load_for_vllm_backend(compiled.source)
        if not compiled.has_json:
            return new_matcher
        blanks = self._blanks
        return lambda stops: BoundedBlanks(new_matcher(stops), blanks)

    def _in_order(self, constraint: Any, is_mistral_lark: bool) -> list[Candidate]:
        kind, text = get_structured_output_key(constraint)
        # Guidance's lexer is greedy, so in a grammar `[a-z]+ "ing"` may match nothing. It has only
        # the older format of structural tags.
        is_free = bool(constraint.grammar or constraint.structural_tag)
        guidance = Candidate("guidance", partial(self._serialize, kind, text), not is_free)
        other = Candidate(self._name, partial(self._with_vllm_backend, constraint))
        if self._options.backend == "guidance":
            return [guidance]
        if is_mistral_lark:
            # xgrammar lets a pattern match special tokens, which frees a tool's arguments.
            return [guidance] if "%json" in text else [guidance, other]
        if self._options.backend != "auto":
            return [other]
        with suppress(ReadDifferently):
            if self._suits_guidance and constraint.structural_tag:
                grammar = _ANY_TOKENS + tag_as_lark(json.loads(text), self._markers)
                return [Candidate("guidance", lambda: grammar, is_bounded=True), other]
            if self._suits_guidance and not any(marker in text for marker in self._markers):
                if constraint.regex is not None:
                    grammar = regex_as_lark(text)
                    return [Candidate("guidance", lambda: grammar, is_bounded=True), other]
                if not is_free:
                    return [guidance, other]
        return [other, guidance]

    @cached_property
    def _blanks(self) -> bytes:
        """The mask of the tokens that are all white space."""
        grammar = llguidance.grammar_from("regex", r"[ \t\r\n]+")
        return llguidance.LLMatcher(self._guidance_tokenizer, grammar).compute_bitmask()

    @cached_property
    def _spellings(self) -> Spellings:
        return Spellings(self._guidance_tokenizer)

    def _is_mistral_lark(self, constraint: Any) -> bool:
        tekken = is_mistral_tokenizer(self._tokenizer) and self._suits_guidance
        return bool(tekken and grammar_is_likely_lark(constraint.grammar))

    @cached_property
    def _markers(self) -> dict[str, int]:
        """Tokens such as `<think>`. Guidance spells them out, and parsers look for the token."""
        added = self._tokenizer.get_added_vocab()
        return {text: token for text, token in added.items() if text.startswith(("<", "["))}

    def _serialize(self, kind: Any, text: str) -> str:
        options = self._options.disable_any_whitespace, self._options.disable_additional_properties
        grammar = str(serialize_guidance_grammar(kind, text, *options))
        if kind not in (StructuredOutputOptions.JSON, StructuredOutputOptions.JSON_OBJECT):
            return grammar
        schema = json.loads(grammar)["grammars"][0]["json_schema"]
        return f"{_ANY_TOKENS}start: %json {json.dumps(schema)}"

    def _load_for_guidance(self, grammar: str, limits: dict[str, Any]) -> NewMatcher:
        tokenizer = self._guidance_tokenizer
        within = llguidance.LLParserLimits(**limits, verbose_errors=False)
        first = llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=within)
        if first.is_error():
            raise ValueError(first.get_error())
        first.compute_bitmask()  # Each copy starts with the lexer states that this builds.
        return lambda stops: GuidanceMatcher(first.deep_copy(), tokenizer, stops)

    def _with_vllm_backend(self, constraint: Any) -> Any:
        options = copy.copy(self._options)
        options.backend = self._name
        params = SamplingParams(structured_outputs=constraint)
        params.verify(self._config.model_config, None, options, self._tokenizer)
        key = get_structured_output_key(params.structured_outputs)
        if self._name != "xgrammar":
            return key  # Loading compiles it.
        context = self._vllm_backend.compile_grammar(*key).ctx
        return context.serialize_json(), len(context.tokenizer_info.special_token_ids)

    def _load_for_vllm_backend(self, source: Any) -> NewMatcher:
        backend, size = self._vllm_backend, self._vllm_backend.vocab_size
        if self._name != "xgrammar":
            backend.compile_grammar(*source)  # Later calls find it in the back end's cache.
            return lambda stops: VllmMatcher(
                backend.compile_grammar(*source, stop_token_ids=set(stops)), size
            )
        text, banned = source
        context = xgrammar.CompiledGrammar.deserialize_json(text, self._xgrammar_tokenizers[banned])

        def new_matcher(stops: frozenset[int]) -> Matcher:
            matcher = xgrammar.GrammarMatcher(context, override_stop_tokens=list(stops) or None)
            return VllmMatcher(XgrammarGrammar(vocab_size=size, matcher=matcher, ctx=context), size)

        return new_matcher

    @cached_property
    def _xgrammar_tokenizers(self) -> dict[int, Any]:
        """By their count of banned tokens. After 0.32, only tags and Lark take special ones."""
        tag = {"type": "structural_tag", "format": {"type": "const_string", "value": "a"}}
        smallest = (
            (StructuredOutputOptions.GRAMMAR, 'root ::= "a"'),
            (StructuredOutputOptions.STRUCTURAL_TAG, json.dumps(tag)),
        )
        found = (self._vllm_backend.compile_grammar(*one).ctx.tokenizer_info for one in smallest)
        return {len(one.special_token_ids): one for one in found}

    @cached_property
    def _vllm_backend(self) -> Any:
        backend = resolve_name(_VLLM_BACKENDS.get(self._name, _VLLM_BACKENDS["xgrammar"]))
        return backend(self._config, self._tokenizer, self._vocabulary)

    @cached_property
    def _guidance_tokenizer(self) -> Any:
        if self._suits_guidance:
            return GuidanceBackend(self._config, self._tokenizer, self._vocabulary).ll_tokenizer
        tokens = next(iter(self._xgrammar_tokenizers.values())).decoded_vocab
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
