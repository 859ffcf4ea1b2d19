"""Rewrites a JSON schema in the few keywords that every back end reads as the standard does.

Back ends take `anyOf`, `allOf` or `$ref` in place of the keywords beside it, so those are merged
here. An object gets only its listed properties. What no grammar can say, such as `not` or
`uniqueItems`, is left to validation.
"""

import json
from typing import Any

import regex
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import specification_with
from vllm.v1.structured_output.backend_xgrammar import STRING_SUPPORTED_FORMATS

from podllm.engine.structured.dialect import whole_string_pattern
from podllm.engine.structured.validation import validator_of

Schema = dict[str, Any] | bool
Parts = list[dict[str, Any]]
"""Schemas that one value has to fit, all of them."""

_NUMBER = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_KEYWORDS_OF = {
    "object": {"properties", "required", "additionalProperties", "patternProperties"}
    | {"propertyNames", "minProperties", "maxProperties"},
    "array": {"items", "prefixItems", "additionalItems", "minItems", "maxItems"},
    "string": {"pattern", "format", "minLength", "maxLength"},
    "number": _NUMBER,
    "integer": _NUMBER,
}
_KEYWORDS = {"type", "enum", "const", "anyOf", "oneOf", "not"}.union(*_KEYWORDS_OF.values())


def simplify(schema: Schema) -> dict[str, Any]:
    rewriter = _Rewriter(schema)
    try:
        root = rewriter.inline(schema)
    except Unresolvable as error:
        raise ValueError(f"$ref {error.ref!r} is not in the schema, and none is fetched") from None
    except RecursionError:
        raise ValueError("a $ref leads back to itself, or the schema nests too deeply") from None
    except (TypeError, AttributeError) as error:
        raise ValueError(f"a keyword of the schema has the wrong kind of value: {error}") from None
    if root is False:
        raise ValueError("no value fits the schema")
    definitions = {name: one for name, one in rewriter.definitions.items() if one is not False}
    return ({} if root is True else root) | ({"$defs": definitions} if definitions else {})


class _Rewriter:
    def __init__(self, root: Schema) -> None:
        self._validator = validator_of(root)
        draft = specification_with(self._validator.META_SCHEMA["$schema"])
        self._resolver = Registry[Any]().resolver_with_root(draft.create_resource(root))
        self._names: dict[str, str] = {}
        self.definitions: dict[str, Schema] = {}

    def inline(self, *schemas: Schema) -> Schema:
        """Return one schema for the values that fit all of these."""
        parts = self._flatten(schemas, [])
        return parts is not None and self._merge(parts)

    def _nested(self, *schemas: Schema) -> Schema:
        """As `inline`, but what came through a `$ref` is defined once, since it may recur."""
        refs: list[str] = []
        if (parts := self._flatten(schemas, refs)) is None or not refs:
            return parts is not None and self._merge(parts)
        if (name := self._names.get(key := json.dumps(parts))) is None:
            name = self._names[key] = f"d{len(self._names)}"
            self.definitions[name] = self._merge(parts)
        return self.definitions.get(name) is not False and {"$ref": f"#/$defs/{name}"}

    def _flatten(self, schemas: Any, refs: list[str]) -> Parts | None:
        """Spread `$ref` and `allOf` into parts, and note each `$ref`. None if nothing fits."""
        parts: Parts = []
        for schema in schemas:
            if schema is False:
                return None
            if schema is True:
                continue
            inner = schema.get("allOf", [])
            if ref := schema.get("$ref"):
                refs.append(ref)
                inner = [self._resolver.lookup(ref).contents, *inner]
            if (more := self._flatten(inner, refs)) is None:
                return None
            for part in (*more, {k: v for k, v in schema.items() if k in _KEYWORDS}):
                if part and part not in parts:
                    parts.append(part)
        return parts

    def _merge(self, parts: Parts) -> Schema:
        if found := _take(parts, "const") or _take(parts, "enum"):
            keyword, given, others = found
            values = [given] if keyword == "const" else given
            fits = self._validator.evolve(schema={"allOf": others}).is_valid
            return bool(values := list(filter(fits, values))) and {"enum": values}
        if found := _take(parts, "anyOf") or _take(parts, "oneOf"):
            keyword, branches, others = found
            rivals = list(filter(_only_requires, branches)) if keyword == "oneOf" else []
            return _any_of(
                self._nested(*others, one, *({"not": rival} for rival in rivals if rival != one))
                for one in branches
            )
        kinds = _types(parts)
        return kinds is None or _any_of(self._typed(kind, parts) for kind in kinds)

    def _typed(self, kind: str, parts: Parts) -> Schema:
        schema: dict[str, Any] = {"type": kind}
        for keyword in sorted(_KEYWORDS_OF.get(kind, ())):
            if values := _all(parts, keyword):
                if keyword in ("pattern", "format", "multipleOf"):
                    schema[keyword] = values[0]
                elif keyword.startswith(("min", "exclusiveMin")):
                    schema[keyword] = max(values)
                elif keyword.startswith(("max", "exclusiveMax")):
                    schema[keyword] = min(values)
        if kind == "object":
            return self._object(schema, parts)
        if kind == "array":
            return self._array(schema, parts)
        # xgrammar follows only one of these two.
        if "pattern" in schema or schema.get("format") not in STRING_SUPPORTED_FORMATS:
            schema.pop("format", None)
        if "pattern" in schema:
            schema["pattern"] = whole_string_pattern(schema["pattern"])
        return schema

    def _object(self, schema: dict[str, Any], parts: Parts) -> Schema:
        listed = [name for properties in _all(parts, "properties") for name in properties]
        required = dict.fromkeys(name for names in _all(parts, "required") for name in names)
        patterns = {k: v for one in _all(parts, "patternProperties") for k, v in one.items()}
        extras = _all(parts, "additionalProperties")
        lists = patterns or _all(parts, "properties")
        is_open = extras or not lists or schema.get("minProperties", 0) > len(listed)
        match self.inline(*_all(parts, "propertyNames")):
            case {"enum": names}:
                listed, is_open = listed + names, False
            case {"pattern": pattern} if is_open and not patterns:
                patterns, is_open = {pattern: {"allOf": extras}}, False

        properties = {
            name: self._nested(*(one for part in parts for one in _schemas_of(name, part)))
            for name in dict.fromkeys([*listed, *required])
        }
        for excluded in filter(_only_requires, _all(parts, "not")):
            optional = [name for name in excluded["required"] if name not in required]
            properties |= dict.fromkeys(optional[-1:], False)
        if any(properties[name] is False for name in required):
            return False
        if allowed := {name: one for name, one in properties.items() if one is not False}:
            schema |= {"properties": allowed, "required": list(required)}
        # Where only a listed name matches, guidance would write a comma and have no name to follow.
        if unlisted := {
            whole_string_pattern(pattern): self._nested(one)
            for pattern, one in patterns.items()
            if not any(regex.search(pattern, name) for name in properties)
        }:
            schema["patternProperties"] = unlisted
        return schema | {"additionalProperties": bool(is_open) and self._nested(*extras)}

    def _array(self, schema: dict[str, Any], parts: Parts) -> Schema:
        layouts = [_layout(part) for part in parts]
        prefix = [
            self._nested(*(first[at] if at < len(first) else rest for first, rest in layouts))
            for at in range(max(len(first) for first, _ in layouts))
        ]
        schema["items"] = self._nested(*(rest for _, rest in layouts))
        if prefix:
            schema["prefixItems"] = prefix
            if schema["items"] is True and schema.get("minItems", 0) <= len(prefix):
                schema["items"] = False
        return schema


def _all(parts: Parts, keyword: str) -> list[Any]:
    return [part[keyword] for part in parts if part.get(keyword) is not None]


def _take(parts: Parts, keyword: str) -> tuple[str, Any, Parts] | None:
    """Return the keyword, its first value, and the parts without that."""
    for at, part in enumerate(parts):
        if keyword in part:
            rest = dict(part)
            return keyword, rest.pop(keyword), [*parts[:at], rest, *parts[at + 1 :]]
    return None


def _any_of(branches: Any) -> Schema:
    possible: list[Schema] = [branch for branch in branches if branch is not False]
    return {"anyOf": possible} if len(possible) > 1 else bool(possible) and possible[0]


def _only_requires(schema: Schema) -> bool:
    return isinstance(schema, dict) and schema.keys() & _KEYWORDS - {"type"} == {"required"}


def _types(parts: Parts) -> list[str] | None:
    """Return the types that all parts allow, or else the one that their keywords speak of."""
    named = [[kinds] if isinstance(kinds, str) else kinds for kinds in _all(parts, "type")]
    if not named:
        used = {keyword for part in parts for keyword in part}
        return [kind for kind, keywords in _KEYWORDS_OF.items() if used & keywords][:1] or None
    return [
        kind
        for kind in dict.fromkeys(kind for kinds in named for kind in kinds)
        if all(kind in kinds or (kind == "integer" and "number" in kinds) for kinds in named)
    ]


def _schemas_of(name: str, part: dict[str, Any]) -> list[Schema]:
    """Return what one part asks of the property of this name."""
    patterns = part.get("patternProperties") or {}
    found = [one for pattern, one in patterns.items() if regex.search(pattern, name)]
    if name in (properties := part.get("properties") or {}):
        found.insert(0, properties[name])
    return found or [part.get("additionalProperties", True)]


def _layout(part: dict[str, Any]) -> tuple[list[Schema], Schema]:
    """Return the schemas of an array's first items, and that of the rest, in any draft's words."""
    if isinstance(items := part.get("items", True), list):
        return items, part.get("additionalItems", True)
    return part.get("prefixItems", []), items
