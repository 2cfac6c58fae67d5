import pytest

import rollmill
from rollmill import Action, Observation
from support.worlds import AsyncCounter, Calculator, Counter


@pytest.mark.parametrize(
    ("given", "flags"),
    [
        ({}, (False, False, False)),
        ({"done": True}, (True, True, False)),
        ({"done": True, "truncated": True}, (True, False, True)),
        ({"truncated": True}, (True, False, True)),
        ({"terminated": True}, (True, True, False)),
        ({"done": True, "terminated": False}, (True, False, True)),
        ({"terminated": True, "truncated": True}, (True, True, True)),
    ],
)
def test_done_means_over_either_way(given, flags):
    observation = Observation("x", **given)
    assert (observation.done, observation.terminated, observation.truncated) == flags


def test_an_observation_reads_as_text():
    assert Observation(text="hi", info={"a": 1}) == Observation("hi", metadata={"a": 1})
    assert Observation({"a": 1, "b": "two"}).to_string() == "a: 1\nb: two"
    assert Observation(["x", 2]).text == "x\n2"
    with pytest.raises(TypeError, match="not both"):
        Observation("a", text="b")


class Database(rollmill.BaseEnvironment):
    """Overrides `step`, takes no seed, and writes to its own state."""

    def __init__(self):
        super().__init__(name="DatabaseEnvironment")
        self.closed = False

    def reset(self):
        self.state.current_observation = observation = Observation(data={"status": "connected"})
        return observation

    def step(self, action):
        return Observation(data={"results": action.parameters.get("sql")})

    def get_available_actions(self):
        return ["query", "insert"]

    def close(self):
        self.closed = True


def test_an_overridden_step_is_tracked_and_with_resets_and_closes():
    with Database() as database:
        assert database.get_current_observation().data == {"status": "connected"}
        for sql in "abc":
            database.step(Action(name="query", parameters={"sql": sql}))
        assert database.get_state().step_count == 3
        assert [(a.parameters["sql"], o.data["results"]) for a, o in database.get_history(n=2)] == [
            ("b", "b"),
            ("c", "c"),
        ]
        assert database.get_history(0) == []
        database.reset(seed=3, task={})
        assert database.state.action_history == []
    assert database.closed
    assert [spec.name for spec in database.describe().actions] == ["query", "insert"]


async def test_async_with_resets():
    async with AsyncCounter() as counter:
        assert (await counter.step("go")).text == "at 1"
        assert counter.state.step_count == 1


def test_a_subclass_that_calls_super_counts_each_step_once():
    class Loud(Counter):
        def reset(self, *, seed=None):
            return super().reset(seed=seed)

        def step(self, action):
            self.state = "mine"
            return Observation(super().step(action).text.upper())

    with Loud() as loud:
        loud.step("go")
        assert [o.text for _, o in loud.get_history()] == ["AT 1"]
        assert loud.state == "mine"


def test_declared_actions_dispatch_in_any_letter_case_and_convert_their_parameters():
    with Calculator() as calculator:
        assert calculator.get_available_actions() == ["add", "look"]
        assert calculator.step(Action("ADD", {"amount": "4"})).data == {"total": 4}
        assert calculator.step({"name": "add", "parameters": {"amount": 1, "sign": "minus"}}).data == {"total": 3}
        assert calculator.step("look").data == {"total": 3}


@pytest.mark.parametrize(
    ("action", "text"),
    [
        (Action("fly"), "Unknown action: fly. Available actions: add, look"),
        (7, "Unknown action: 7"),
        (Action("add"), "missing required field `amount`"),
        (Action("add", {"amount": "many"}), "Expected `int`"),
        (Action("add", {"amount": 1, "sing": "plus"}), "unknown field `sing`"),
        (Action("add", {"amount": 13}), "13 is unlucky"),
    ],
)
def test_a_bad_action_is_an_observation_and_the_episode_goes_on(action, text):
    with Calculator() as calculator:
        observation = calculator.step(action)
        assert text in observation.data["error"]
        assert observation.metadata == {"error": True}
        assert calculator.step(Action("add", {"amount": 10})).done
        assert calculator.state.step_count == 2


def test_the_schema_derives_from_the_method():
    add, look = Calculator().describe().actions
    assert add.description == "Add to the total."
    assert add.parameters == {
        "type": "object",
        "properties": {
            "amount": {"description": "How much.", "type": "integer"},
            "sign": {"enum": ["minus", "plus"], "default": "plus"},
        },
        "required": ["amount"],
        "additionalProperties": False,
    }
    assert look.parameters["properties"] == {}


def test_mistakes_in_a_class_are_named():
    with pytest.raises(TypeError, match=r"Mixed\.step must not be async"):

        class Mixed(rollmill.Environment):
            async def step(self, action): ...

    class Tuples(Counter):
        def step(self, action):
            return "at 1", 0.0, False

    with pytest.raises(TypeError, match=r"Tuples\.step must return a rollmill\.Observation, not tuple"):
        Tuples().step("go")
