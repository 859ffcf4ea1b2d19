"""Schemas as pydantic and Zod write them, and seeded random ones."""

import datetime
import enum
import uuid
from decimal import Decimal
from typing import Annotated, Literal

from pydantic import BaseModel, Field, HttpUrl, TypeAdapter


class Colour(enum.StrEnum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]
    colour: Colour = Field(Colour.RED, description="Of its coat.")


class Node(BaseModel):
    label: str = Field(max_length=3)
    children: list["Node"] = Field(max_length=1)


def _zod(**schema):
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+"
_TEXT, _SAFE = {"type": "string"}, 2**53 - 1
_TYPES = [
    (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "dog", "colour": "red"}),
    (Node, {"label": "a", "children": [{"label": "b", "children": []}]}),
    (Cat | None, None),
    (Decimal, "1.50"),
    (Annotated[Decimal, Field(max_digits=5, decimal_places=2)], "12.5"),
    (Annotated[float, Field(gt=0, multiple_of=0.01)], 0.07),
    (set[int], [1, 2]),
    (tuple[int, str], [1, "a"]),
    (dict[str, float], {"a": 1.5}),
    (dict[Colour, int], {"blue": 1}),
    (dict[Annotated[str, Field(pattern="^k")], bool], {"key": True}),
    (datetime.datetime, "2024-02-28T12:00:00Z"),
    (datetime.timedelta, "P1D"),
    (uuid.UUID, "123e4567-e89b-42d3-a456-426614174000"),
    (HttpUrl, "https://example.org/a"),
    (bytes, "abc"),
    (Annotated[str, Field(pattern=r"^\p{L}+$", max_length=9)], "été"),
]
EVERYDAY = [
    *((TypeAdapter(kind).json_schema(), value) for kind, value in _TYPES),
    (_zod(type="string", format="email", pattern=_EMAIL + "[A-Za-z]{2,}$"), "a.b@c.org"),
    (_zod(type="string", format="starts_with", pattern="^https:\\/\\/.*"), "https://a"),
    (_zod(type="integer", minimum=-_SAFE, maximum=_SAFE), 12),
    (_zod(type="object", propertyNames=_TEXT, additionalProperties=_TEXT), {"a": "b"}),
    (_zod(type=["string", "null"]), None),
    (_zod(type="array", items=[_TEXT, {"$ref": "#/items/0"}], minItems=2, maxItems=2), ["a", "b"]),
    (_zod(allOf=[{"properties": {"a": _TEXT}}, {"properties": {"b": _TEXT}}]), {"a": "", "b": ""}),
    (_zod(type="object", properties={"next": {"$ref": "#"}}), {"next": {"next": {}}}),
]
"""Each schema, with a value that fits it."""


def random_schema(chance, depth=2):
    """A schema that some value fits, and that a grammar can hold an answer to."""
    leaves = [
        {"type": "string", "pattern": chance.choice(["^[A-Z]", "ing$", "[0-9]{2}", "^a|b$"])},
        {"type": "string", "minLength": 1, "maxLength": chance.randint(1, 4)},
        {"type": "integer", "minimum": chance.randint(-20, 0), "maximum": 50, "multipleOf": 5},
        {"type": "string", "enum": ["a", "bb", 3], "minLength": chance.randint(1, 2)},
        {"type": ["boolean", "null"]},
        {"allOf": [{"type": "number", "minimum": 3}, {"type": "integer", "maximum": 9}]},
    ]
    if not depth:
        return chance.choice(leaves)
    one, other = (random_schema(chance, chance.randrange(depth)) for _ in range(2))
    pair = {"type": "object", "properties": {"a": one, "b": other}}
    either = [{"required": ["a"]}, {"required": ["b"]}]
    return chance.choice(
        [
            pair | {"required": chance.sample("ab", chance.randint(0, 2))},
            pair | {"anyOf": either},
            pair | {"oneOf": either},
            pair | {"required": ["c"], "additionalProperties": {"type": "boolean"}},
            {"allOf": [{"properties": {"a": one}, "required": ["a"]}, {"properties": {"b": other}}]}
            | {"required": ["b"]},
            {"type": "array", "items": one, "minItems": 1, "maxItems": 2},
            {"type": "array", "prefixItems": [one, other], "minItems": 2},
            {"anyOf": [one, other]},
        ]
    )
