"""The `latest_pages` setting: older pages and pictures are left out of a prompt, and stay in the transcript."""

from dataclasses import dataclass
from typing import Any

from rollmill.environments.scrubbing import scrub
from rollmill.environments.values import Observation
from rollmill.policies.transcript import Call, Message, spans_of

PAGE_LEFT_OUT = "[left out]"
PICTURE_LEFT_OUT = "[an older picture was left out]"


@dataclass(slots=True)
class _Page:
    """An observation's text, whole and shortened."""

    whole: str
    short: str
    place: int | None
    """Of its message. None while that is pending."""


def without_page(observation: Observation) -> Observation | None:
    """A browser's observation with only the action's outcome, the URL and the like. None if it is no browser's."""
    data = observation.data
    if not (isinstance(data, dict) and {"content", "snapshot"} <= data.keys()):
        return None
    return Observation(data | {"content": PAGE_LEFT_OUT, "snapshot": PAGE_LEFT_OUT}, metadata=observation.metadata)


class LatestPages:
    """Chooses the messages of each of one episode's prompts. `LLMPlayer` tells it what each observation has added.

    A shortened message is a message of its own in the transcript, and a call lists the places of those that it was
    sent, as an agent's call does. So the record holds both what the environment showed and what the model read.
    """

    def __init__(self, count: int, messages: list[Message]) -> None:
        self._count = count
        self._messages = messages
        self._pages: list[_Page] = []
        self._pictures: list[int] = []  # the place of each one's message
        self._pending_pictures = 0
        self._stand_ins: dict[int, int] = {}  # for a message's place, that of its latest shortened form
        self._shortened: set[int] = set()
        self._last_prompt: list[int] = []

    def add_page(self, whole: str, short: str, place: int | None) -> None:
        self._pages.append(_Page(scrub(whole, set()), scrub(short, set()), place))

    def add_pictures(self, count: int) -> None:
        self._pending_pictures += count

    def shorten(self) -> None:
        """Called once the pending message has been added. Adds a shortened form of each message that now needs one."""
        newest = len(self._messages) - 1
        for page in self._pages:
            if page.place is None:
                page.place = newest
        self._pictures += [newest] * self._pending_pictures
        self._pending_pictures = 0

        changed: dict[int, Message] = {}

        def latest_form(place: int) -> Message:
            return changed.get(place) or self._messages[self._stand_ins.get(place, place)]

        while len(self._pages) > self._count:
            page = self._pages.pop(0)
            assert page.place is not None
            changed[page.place] = _with_text_replaced(latest_form(page.place), page.whole, page.short)
        while len(self._pictures) > self._count:
            place = self._pictures[0]
            changed[place] = _without_picture(latest_form(place), self._pictures.count(place))
            del self._pictures[0]
        for place, message in changed.items():
            self._stand_ins[place] = len(self._messages)
            self._shortened.add(len(self._messages))
            self._messages.append(message)

    def prompt_for(self, call: Call, tool_count: int) -> list[Message]:
        """The prompt, within the turns that `history` has left the call. The call is changed to list its messages."""
        turns = [*range(call.prompt_head or 0), *range(call.prompt_from or 0, call.reply)]
        places = [self._stand_ins.get(place, place) for place in turns if place not in self._shortened]
        shared = len(self._last_prompt)
        if places[:shared] != self._last_prompt:
            call.parent = None
            shared = 0
        if places != turns:
            call.prompt_head = None
            call.prompt_from = None
        call.prompt_spans = spans_of(places[shared:])
        call.tool_indices = list(range(tool_count))
        self._last_prompt = places
        return [self._messages[place] for place in places]


def _with_text_replaced(message: Message, old: str, new: str) -> Message:
    content = message["content"]
    if isinstance(content, str):
        return message | {"content": content.replace(old, new, 1)}
    parts = [part | {"text": part["text"].replace(old, new, 1)} if "text" in part else part for part in content]
    return message | {"content": parts}


def _without_picture(message: Message, place_from_the_end: int) -> Message:
    """Observations' pictures come last in a message. Those before them are the task's, and stay."""
    parts: list[dict[str, Any]] = list(message["content"])
    parts[-place_from_the_end] = {"type": "text", "text": PICTURE_LEFT_OUT}
    return message | {"content": parts}
