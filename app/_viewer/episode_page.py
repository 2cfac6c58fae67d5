"""One page of an episode, as plain JSON values."""

from typing import Any

from rollmill._viewer.conversation import Conversation
from rollmill._viewer.grades import grades
from rollmill._viewer.steps import STEPS_PER_PAGE, reward_text, steps_of_page, turn
from rollmill.environments.question import question_in
from rollmill.runtime.analysis.browsing.grading import expected_answer, graders_of
from rollmill.runtime.analysis.browsing.query import NotFound
from rollmill.runtime.analysis.browsing.search import Phrase
from rollmill.runtime.analysis.browsing.texts import as_text, holds_text, texts_in_message, texts_in_value
from rollmill.runtime.dataset.episode_buffer import reward_without_steps
from rollmill.runtime.dataset.reader import StoredRun
from rollmill.runtime.grading.answers import final_answer
from rollmill.runtime.rollouts import Rollout

MAX_ARTIFACT_BYTES_SHOWN = 2**20

_COLUMNS = (
    "round",
    "task_index",
    "sample",
    "task_id",
    "source",
    "total_reward",
    "steps",
    "stop_reason",
    "stop_detail",
    "flags",
    "attempts",
    "policy_version",
    "duration",
)


def episode_page(run: StoredRun, episode: Rollout, page: int, call: int | None = None) -> dict[str, Any]:
    """It reads only the page's own observations. With `call`, the messages are that call's prompt and reply."""
    steps = steps_of_page(episode, page)
    if not steps:
        raise NotFound(f"the episode has no page {page + 1:,}")
    if call is not None and (call not in range(len(episode.calls)) or episode.messages is None):
        raise NotFound(f"the episode has no call {call:,}")

    conversation = Conversation(episode) if episode.messages is not None else None
    graders = graders_of(run.manifest, episode.source)
    return {
        **{name: getattr(episode, name) for name in _COLUMNS},
        "env_seed": None if episode.env_seed is None else str(episode.env_seed),  # JavaScript would round a long one
        "task": as_text(episode.task, indent=2) if episode.task else None,
        "tools": as_text(episode.tools, indent=2) if episode.tools else None,
        **_question_and_answers(run, episode, graders),
        "env_reward": reward_text(sum(episode.rewards) + reward_without_steps(episode)),
        "grades": grades(episode, graders),
        "helper_calls": [{**helper_call, "seed": str(helper_call["seed"])} for helper_call in episode.helper_calls],
        "artifacts": [_artifact(name, content) for name, content in episode.artifacts.items()],
        "page": page,
        "per_page": STEPS_PER_PAGE,
        "turns": [
            turn(episode, step) | {"is_tool_use": bool(conversation and step in conversation.tool_steps)}
            for step in steps
        ],
        **_messages_and_calls(conversation, page, call),
    }


def _question_and_answers(run: StoredRun, episode: Rollout, graders: list[dict[str, Any]]) -> dict[str, str | None]:
    answer = episode.answer
    if answer is None and holds_text(run.codecs.actions.type):
        answer = final_answer(episode)
    expected = expected_answer(episode.task, graders)
    values = {
        "prompt": question_in(episode.task.get("prompt")),
        "answer": answer,
        "expected": episode.infos[-1].get("expected") if expected is None else expected,
    }
    return {name: None if value is None else as_text(value) for name, value in values.items()}


def _messages_and_calls(conversation: Conversation | None, page: int, call: int | None) -> dict[str, Any]:
    if conversation is None:
        return {"messages": None, "calls": [], "is_tree": False}
    places = conversation.places_of_page(page) if call is None else conversation.places_of_call(call)
    messages = [conversation.message(place) for place in places]
    return {"messages": messages, "calls": conversation.calls(), "is_tree": conversation.is_tree}


def _artifact(name: str, content: bytes) -> dict[str, Any]:
    """One with no `text` can still be downloaded."""
    is_shown = len(content) <= MAX_ARTIFACT_BYTES_SHOWN and b"\0" not in content
    return {"name": name, "size": len(content), "text": content.decode(errors="replace") if is_shown else None}


def pages_with(phrase: Phrase, run: StoredRun, episode: Rollout) -> list[int]:
    """The pages on which a search has hits."""
    conversation = Conversation(episode) if episode.messages is not None else None
    reads_steps = conversation is None or conversation.is_tree
    has_text = holds_text(run.codecs.observations.type)
    pages = []
    for page in range(episode.steps // STEPS_PER_PAGE + 1):
        texts: list[str] = []
        if conversation and episode.messages:
            for place in conversation.places_of_page(page):
                texts += texts_in_message(episode.messages[place])
        for step in steps_of_page(episode, page) if reads_steps else ():
            texts += texts_in_value(episode.observations[step] if has_text else None)
            texts += texts_in_value(episode.actions[step - 1] if step else None)
        if any(map(phrase.find_in, texts)):
            pages.append(page)
    return pages
