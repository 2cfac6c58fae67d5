import contextlib
import json

import jsonschema
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given, settings
from hypothesis import strategies as st

from rollmill import Action, InvalidAction, WebEnvironment
from rollmill.environments.values import ActionSpec, Description
from rollmill.policies.llm import space_text
from rollmill.policies.llm.action_formats import SpaceActions
from rollmill.policies.llm.react import read_arguments
from rollmill.policies.llm.reply_formats import reply_format_for
from rollmill.policies.llm.settings import PlaySettings
from rollmill.policies.models.errors import RequestError
from rollmill.policies.models.responses import Reply, read_reply
from support.strategies import plain, standard_space
from support.worlds import Calculator


def read(space, text):
    return SpaceActions(Description("test", action_space=space)).from_text(text, is_cut=False)


@given(standard_space(), st.integers(0, 2**31))
def test_a_value_of_any_standard_space_is_read_back_as_shown_and_as_json(space, seed):
    space.seed(seed)
    value = space.sample()
    as_json = json.dumps(value, default=lambda array: array.tolist())
    jsonschema.validate(json.loads(as_json), space_text.schema(space))
    for text in (space_text.show(value, []), as_json):
        parsed = read(space, f"I think so.\nAction: {text}\nThat is all.")
        assert data_equivalence(plain(parsed), plain(value), exact=True)
        assert space.contains(parsed)


PIECES = [
    "Action: ",
    "Action Input: ",
    "add",
    "look",
    "\n",
    "[",
    "]",
    "{",
    "}",
    '"',
    "'",
    ",",
    " ",
    "1",
    "-",
    ".",
    "e9",
]
NOISE = st.lists(st.sampled_from([*PIECES, "null", "NaN", "9" * 5000, '"action":', "[" * 2000]) | st.text(max_size=3))


@settings(max_examples=300)
@given(standard_space(), NOISE.map("".join))
def test_any_reply_gives_a_member_of_the_space_or_a_reason(space, text):
    with contextlib.suppress(InvalidAction):
        assert space.contains(read(space, text))


@settings(max_examples=300)
@given(st.sampled_from(["text", "tools", "react"]), st.booleans(), NOISE.map("".join))
def test_no_reply_makes_a_reply_format_raise(name, constrained, text):
    chosen = PlaySettings(protocol=name, constrained=constrained and name != "react")
    for environment in (Calculator().describe(), Description("test", action_space=spaces.Box(0, 1, (2,)))):
        function = {"name": "add" if environment.actions else "act", "arguments": text}
        reply = Reply({"role": "assistant", "content": text, "tool_calls": [{"id": "", "function": function}]})
        (requested,) = reply_format_for(chosen, environment).read(reply, 0)
        assert (requested.action is None) != (requested.problem is None)


def test_react_reads_a_bare_value_for_a_parameter_that_is_required_but_not_described():
    search = ActionSpec("search", "", {"type": "object", "required": ["query"]})
    react = reply_format_for(PlaySettings(protocol="react"), Description("test", actions=(search,)))
    (requested,) = react.read(Reply({"role": "assistant", "content": "Action: search\nAction Input: cats"}), 0)
    assert requested.action == Action("search", {"query": "cats"})


@pytest.mark.parametrize(
    ("name", "written", "arguments"),
    [
        ("scroll", "down", {"direction": "down"}),
        ("scroll", '"up"', {"direction": "up"}),
        ("scroll", '{"selector": "down"}', {"selector": "down"}),
        ("click", "right", {"selector": "right"}),
    ],
)
def test_react_reads_a_bare_value_for_an_action_with_options(name, written, arguments):
    (spec,) = [spec for spec in WebEnvironment().describe().actions if spec.name == name]
    assert read_arguments(spec, written) == arguments


@pytest.mark.parametrize("written", ["red", "green"])
def test_react_refuses_a_bare_value_that_several_parameters_list_or_none(written):
    properties = {"ink": {"enum": ["red", "blue"]}, "paper": {"enum": ["red", "white"]}, "note": True}
    with pytest.raises(InvalidAction):
        read_arguments(ActionSpec("paint", "", {"type": "object", "properties": properties}), written)


KEYS = st.sampled_from(["choices", "message", "content", "tool_calls", "function", "usage", "text", "prompt_tokens"])
SHAPES = st.recursive(st.none() | st.integers() | st.text(max_size=2), lambda s: st.lists(s) | st.dictionaries(KEYS, s))


@given(SHAPES, SHAPES)
def test_any_body_is_a_reply_or_a_request_error(message, usage):
    for body in (message, {"choices": [{"message": message}], "usage": usage}):
        with contextlib.suppress(RequestError):
            assert isinstance(read_reply(body, 5).text, str)


@pytest.mark.parametrize(
    "text",
    ["1", "Action: 1", "action:1.", "**Action:** `1`", "Action: <1>", "Action: 1 (hit)", "Action: 0?\nNo.\nAction: 1",
     "Action: 1\nObservation: (20, 4, 0)\nAction: 0", "```\nAction: 1\n```"],
)  # fmt: skip
def test_the_usual_ways_to_write_a_number(text):
    assert read(spaces.Discrete(2), text) == 1


@pytest.mark.parametrize(
    "text", ["", "hit", "Action: 2", "Action: 0 or 1", "Action: 0.5", "Action: True", "Action: 1,0"]
)
def test_a_doubtful_number_is_not_guessed_at(text):
    with pytest.raises(InvalidAction, match="is not a whole number from 0 to 1"):
        read(spaces.Discrete(2), text)


def test_arrays_are_read_in_several_spellings_and_checked():
    space = spaces.Box(-1, 1, (2,))
    for text in ("[0.5, -1]", "(0.5, -1)", "0.5, -1", "[ 0.5 -1. ]", "[\n0.5,\n-1\n]"):
        assert np.array_equal(read(space, f"Action: {text}"), [0.5, -1])
    for text in ("[0.5]", "[0.5, 2]", "[NaN, 0]", '["a", "b"]'):
        with pytest.raises(InvalidAction, match=r"is not a list of 2 numbers from -1\.0 to 1\.0"):
            read(space, text)
