import random
from typing import Annotated, Literal

import jsonschema
import msgspec
import pydantic
import pytest

import rollmill
from rollmill.policies.random_values import draw_value


def draws(schema):
    generator = random.Random(0)
    return [draw_value(schema, generator) for _ in range(200)]


@pytest.mark.parametrize("kind", ["integer", "number"])
@pytest.mark.parametrize(
    "keywords",
    [
        {},
        {"exclusiveMaximum": 0},
        {"exclusiveMaximum": -20},
        {"exclusiveMinimum": 100},
        {"minimum": 0, "exclusiveMaximum": 0.5},
        {"exclusiveMinimum": 0.9, "maximum": 1},
        {"exclusiveMinimum": 0.9, "exclusiveMaximum": 1.1},
        {"minimum": 0, "exclusiveMinimum": 5, "maximum": 9, "exclusiveMaximum": 7},
        {"exclusiveMinimum": 0, "multipleOf": 25},
        {"exclusiveMaximum": 0, "multipleOf": 1.5},
    ],
    ids=str,
)
def test_a_number_is_within_its_bounds(kind, keywords):
    schema = {"type": kind, **keywords}
    validator = jsonschema.Draft202012Validator(schema)
    assert [value for value in draws(schema) if not validator.is_valid(value)] == []


@pytest.mark.parametrize(
    ("bounds", "values"),
    [
        ({}, range(10)),
        ({"exclusiveMinimum": 0.5, "exclusiveMaximum": 3.5}, [1, 2, 3]),
        ({"minimum": 0, "exclusiveMinimum": True, "maximum": 3, "exclusiveMaximum": True}, [1, 2]),
        ({"minimum": 0, "exclusiveMinimum": False, "maximum": 1}, [0, 1]),
    ],
)
def test_every_integer_within_the_bounds_is_drawn(bounds, values):
    assert set(draws({"type": "integer", **bounds})) == set(values)


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    puppies: list["Dog"]


class Order(pydantic.BaseModel):
    share: float = pydantic.Field(gt=0, lt=0.25)
    change: int | None = pydantic.Field(lt=0)
    country: str = pydantic.Field(max_length=2)
    extras: list[int] = pydantic.Field(max_length=0)
    pet: Cat | Dog = pydantic.Field(discriminator="kind")


def test_a_value_fits_a_pydantic_model():
    for value in draws(Order.model_json_schema()):
        Order.model_validate(value, strict=True)


def test_a_value_fits_a_schema_in_an_older_draft():
    schema = {
        "type": "object",
        "definitions": {"size": {"type": "integer"}},
        "properties": {
            "size": {"allOf": [{"$ref": "#/definitions/size"}], "minimum": 50},
            "limit": {"type": ["integer", "null"]},
            "pair": {"type": "array", "items": [{"type": "boolean"}, True]},
        },
        "required": ["size", "limit", "pair", "undescribed"],
    }
    validator = jsonschema.Draft7Validator(schema)
    for value in draws(schema):
        validator.validate(value)


def test_the_random_policy_keeps_to_an_actions_exclusive_bounds():
    class Valve(rollmill.Environment):
        def reset(self):
            return rollmill.Observation("shut")

        @rollmill.action
        def turn(self, by: Annotated[float, msgspec.Meta(gt=0, le=0.5)]):
            return rollmill.Observation("turned", reward=1)

    episode = rollmill.rollout(Valve(), "random", max_steps=20)
    assert (episode.total_reward, episode.flags) == (20, [])
