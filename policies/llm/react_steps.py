"""Finds the step that a ReAct reply means, and where its input ends, among code fences, examples and later steps."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from rollmill.core.errors import InvalidAction
from rollmill.policies.llm.parsing import ACTION_LABEL, CUT_OFF, SEVERAL_ACTIONS, label

MAX_FENCED_STEPS = 8  # each may cost a pass over the reply

_UNCLEAR_END = "it is not clear where the input ends, so write it as a JSON object"
_INPUT_LABEL = label("Action Input")
_FINAL_ANSWER_LABEL = label("Final Answer")
_BLANK = re.compile(r"\s*+")
_NUMBER = re.compile(r"\d+")
_LINE = re.compile(r"[^\n]+")
_LINE_LABEL = re.compile(
    r"(?P<margin>(?>(?:[ \t#*_>`-]|\d{1,2}\. )*))"
    r"(?P<word>action input|action|final answer|thought|observation|question)"
    r"(?: \d{1,3})?[*_]{0,2}[ \t]{0,2}:(?:\*\*|__)?[ \t]*",
    re.IGNORECASE,
)
_FENCE_STARTS_LINE = re.compile(r"[ \t]*+(`{3,}+|~{3,}+(?=\w*+\s*+$))([^`]*+)")
_FENCE_ENDS_LINE = re.compile(r"[^`]*+(`{3,}+)(\w*+)\s*+")
_NAME_LINE = re.compile(r"\s*+([^\n]*+)")
_EMPTY_INPUT = re.compile(r"\s*+(?:(?:none|null|n/a)\s++)?", re.IGNORECASE)
_JSON_START = re.compile(r"\s*+(?=[{\"])")
_ANOTHER_INPUT = re.compile(r"(?:^|\s)\**Action Input\**:")
_ANNOUNCES_EXAMPLE = re.compile(r"\b(?:examples?|form|format|template|syntax|instance|e\.g)\b", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class WrittenCall:
    """An action's name and its input, as the model wrote them."""

    name: str
    input: str


@dataclass(frozen=True, slots=True)
class _Fence:
    """The marks that open or close a code block. Only an opening one has a language."""

    marks: str
    language: str
    start: int
    end: int

    def closes(self, opening: "_Fence") -> bool:
        return not self.language and self.marks.startswith(opening.marks)


@dataclass(frozen=True, slots=True)
class _Start:
    """The label that begins a step, and the fence that is open there."""

    label: re.Match[str]
    is_final_answer: bool
    fence: _Fence | None


@dataclass(frozen=True, slots=True)
class _Step:
    """A call, and its place in the reply."""

    call: WrittenCall
    start: _Start
    end: int
    is_followed: bool
    """Whether a label comes after the input, which is therefore whole even if the reply was cut."""


def find_call(text: str, is_cut: bool, names: set[str]) -> WrittenCall:
    """`names` are the actions', in lower case. Raises InvalidAction if no call is whole, or none is clearly meant."""
    fenced: list[_Step] = []
    position = 0
    while start := _next_start(text, position, names):
        step = _read_step(text, start, names)
        if start.fence is None:
            if fenced and not _are_examples(text, fenced, step):
                raise InvalidAction(SEVERAL_ACTIONS)
            return _whole_call(step, is_cut)
        fenced.append(step)
        if len(fenced) > MAX_FENCED_STEPS:
            raise InvalidAction(SEVERAL_ACTIONS)
        position = step.end

    if not fenced:
        return _whole_call(_step_inside_line(text, is_cut, names), is_cut)
    is_observed = _next_word(text, position) == "observation"
    is_still_fenced = position == len(text) and fenced[-1].is_followed
    if is_cut and not is_observed and not is_still_fenced:  # the step that was meant may be yet to come
        raise InvalidAction(CUT_OFF)
    has_step_inside_line = _INPUT_LABEL.search(text, position) or _FINAL_ANSWER_LABEL.search(text, position)
    if has_step_inside_line and not is_observed:
        raise InvalidAction(SEVERAL_ACTIONS)
    return _meant_among_fenced(text, fenced)


def _whole_call(step: _Step, is_cut: bool) -> WrittenCall:
    if is_cut and not step.is_followed:
        raise InvalidAction(CUT_OFF)
    return step.call


def _text_before(text: str, step: _Step, since: int = 0) -> str:
    assert step.start.fence
    return text[since : step.start.fence.start].strip()


def _are_examples(text: str, fenced: list[_Step], unfenced: _Step) -> bool:
    """Whether the fenced steps are part of the thought that leads to the unfenced one."""
    if all(step.call == unfenced.call for step in fenced):
        return True
    introduction = _text_before(text, fenced[0])
    if _ANNOUNCES_EXAMPLE.search(introduction):
        return True
    is_same_thought = _next_word(text, fenced[-1].end) == "action"
    return bool(introduction) and is_same_thought


def _meant_among_fenced(text: str, steps: list[_Step]) -> WrittenCall:
    first, *others = steps
    if all(step.call == first.call for step in others):
        return first.call
    introduction = _text_before(text, first)
    between = _text_before(text, others[0], first.end)
    if not introduction and not between:  # steps in a row
        return first.call
    if len(others) == 1 and _ANNOUNCES_EXAMPLE.search(introduction) and between:
        is_another_example = _ANNOUNCES_EXAMPLE.search(between) or between.lower().startswith("or")
        if not is_another_example:
            return others[0].call
    raise InvalidAction(SEVERAL_ACTIONS)


def _lines(text: str, position: int) -> Iterator[re.Match[str]]:
    return _LINE.finditer(text, position)


def _label_of(line: re.Match[str]) -> re.Match[str] | None:
    return _LINE_LABEL.match(line.string, line.start(), line.end())


def _fence_of(line: re.Match[str]) -> _Fence | None:
    for pattern in (_FENCE_STARTS_LINE, _FENCE_ENDS_LINE):
        if found := pattern.fullmatch(line.string, line.start(), line.end()):
            return _Fence(found[1], found[2].strip(), found.start(1), line.end())
    return None


def _next_label(text: str, position: int) -> re.Match[str] | None:
    return next(filter(None, map(_label_of, _lines(text, position))), None)


def _word(found: re.Match[str] | None) -> str:
    return found["word"].lower() if found else ""


def _next_word(text: str, position: int) -> str:
    return _word(_next_label(text, position))


def _next_start(text: str, position: int, names: set[str]) -> _Start | None:
    """A label at the start of a line wins over one that a thought merely mentions."""
    open_fence = None
    mention = None
    for line in _lines(text, position):
        found = _label_of(line)
        word = _word(found)
        if mention and word in ("action input", "observation"):
            return mention
        if word == "observation" and position > 0 and open_fence is None:
            return None  # all that follows is imagined

        fence = _fence_of(line)
        is_start = word == "action" or (word == "final answer" and "finish" in names)
        if found and is_start:
            if fence and fence.start < found.end():
                open_fence = fence
            return _Start(found, word == "final answer", open_fence)

        inside_line = ACTION_LABEL.search(text, line.start(), line.end())
        mention = _Start(inside_line, False, open_fence) if inside_line else None
        if fence and open_fence is None:
            open_fence = fence
        elif fence and open_fence and fence.closes(open_fence):
            open_fence = None
    return None


def _step_inside_line(text: str, is_cut: bool, names: set[str]) -> _Step:
    """`Final Answer:` stands for the action `finish`, where there is one."""
    if found := ACTION_LABEL.search(text):
        return _read_step(text, _Start(found, False, _fence_open_at(text, found.start())), names)
    found = _FINAL_ANSWER_LABEL.search(text)
    if found and "finish" in names:
        return _read_step(text, _Start(found, True, _fence_open_at(text, found.start())), names)
    raise InvalidAction(CUT_OFF if is_cut else 'the reply has no "Action:" line')


def _fence_open_at(text: str, position: int) -> _Fence | None:
    fences = list(filter(None, map(_fence_of, _lines(text[:position], 0))))
    return fences[-1] if len(fences) % 2 else None


def _read_step(text: str, start: _Start, names: set[str]) -> _Step:
    if start.is_final_answer:
        name = "finish"
        input_start = start.label.end()
    else:
        name, input_start = _name_and_input_start(text, start.label.end(), names)

    scan_start = _after_json(text, input_start)
    blocks, closing = _blocks_in(text, scan_start, start.fence)
    limit = closing.start if closing else len(text)
    prose = _prose_lines(text[:limit], scan_start, blocks)
    follower = _next_part(prose, start, names)
    input_end = follower.start() if follower else limit

    if any(_ANOTHER_INPUT.search(line[0]) for line in prose if line.start() < input_end) and scan_start == input_start:
        raise InvalidAction(_UNCLEAR_END)
    if follower and start.is_final_answer and _word(follower) == "action":
        if _name_at(text, follower.end()).lower() != "finish":
            raise InvalidAction(SEVERAL_ACTIONS)
        restated = _read_step(text, _Start(follower, False, start.fence), names)
        if restated.call.input:
            return restated

    written = text[input_start:input_end].strip()
    has_stray_fence = written.endswith("\n```") and written.count("```") == 1
    if has_stray_fence:
        written = written.removesuffix("```").rstrip()
    end = closing.end if closing else len(text)
    return _Step(WrittenCall(name, written), start, end, is_followed=follower is not None)


def _name_at(text: str, position: int) -> str:
    line = _NAME_LINE.match(text, position)
    assert line
    name = _INPUT_LABEL.split(line[1], maxsplit=1)[0]
    return name.strip(" \t\r`*\"'.[]").removesuffix("()")


def _name_and_input_start(text: str, position: int, names: set[str]) -> tuple[str, int]:
    name = _name_at(text, position)
    name_line = _NAME_LINE.match(text, position)
    assert name_line
    input_start = name_line.end()
    takes_final_answer = name.lower() == "finish" or len(names) == 1

    for line in _lines(text, position):
        found = _label_of(line)
        word = _word(found)
        if found and (word == "action input" or (word == "final answer" and takes_final_answer)):
            input_start = found.end()
            break
        if word in ("action", "observation", "final answer"):
            break
        if inside_line := _INPUT_LABEL.search(text, line.start(), line.end()):
            input_start = inside_line.end()
            break

    empty = _EMPTY_INPUT.match(text, input_start)
    assert empty
    final_answer = _FINAL_ANSWER_LABEL.match(text, empty.end())
    if final_answer and takes_final_answer:
        return name, final_answer.end()
    return name, input_start


def _after_json(text: str, position: int) -> int:
    """Where the JSON object or string at `position` ends, if there is one. Labels and fences inside it are text."""
    if found := _JSON_START.match(text, position):
        with contextlib.suppress(ValueError, RecursionError):
            return json.JSONDecoder(strict=False).raw_decode(text, found.end())[1]
    return position


def _blocks_in(text: str, position: int, outer: _Fence | None) -> tuple[list[range], _Fence | None]:
    """The input's own code blocks, and the fence that closes `outer`, which the step is in."""
    fences = list(filter(None, map(_fence_of, _lines(text, position))))
    blocks: list[range] = []
    opening = None
    for index, fence in enumerate(fences):
        if opening is not None:
            if fence.closes(opening):
                blocks.append(range(opening.start, fence.end))
                opening = None
        elif outer and fence.closes(outer) and not _opens_inner_block(text, position, fences, index):
            return blocks, fence
        else:
            opening = fence
    return blocks, None


def _opens_inner_block(text: str, input_start: int, fences: list[_Fence], index: int) -> bool:
    """A bare fence may close the step's block, or open one of the input's. Raises InvalidAction if both fit."""
    fence = fences[index]
    if index + 1 == len(fences) or fences[index + 1].language:
        return False
    following = fences[index + 1]
    content = text[fence.end : following.start]
    before = text[max(input_start, fence.start - 200) : fence.start].strip()
    if not content.strip():
        return False
    if before.endswith(":"):
        return True
    if _next_label(content, 0):
        return False
    if not before:
        return True
    next_block_end = fences[index + 2].start if index + 2 < len(fences) else len(text)
    if _next_start(text[following.end : next_block_end], 0, {"finish"}):
        return False
    ends_with_two_fences = _BLANK.fullmatch(text, fences[-2].end, fences[-1].start)
    if ends_with_two_fences:
        return True
    raise InvalidAction(_UNCLEAR_END)


def _prose_lines(text: str, position: int, blocks: list[range]) -> list[re.Match[str]]:
    lines: list[re.Match[str]] = []
    for block in blocks:
        lines += _LINE.finditer(text, position, block.start)
        position = block.stop
    lines += _lines(text, position)
    return lines


def _next_part(prose: list[re.Match[str]], start: _Start, names: set[str]) -> re.Match[str] | None:
    """The label that ends an input. One that is indented, or in lower case, is more likely a line of code or YAML."""
    own_label = _NUMBER.sub("1", start.label[0])
    own_indent = len(own_label) - len(own_label.lstrip(" \t"))
    labels = [_label_of(line) for line in prose]
    for found, following in zip(labels, [*labels[1:], None], strict=False):
        if found is None or found.string[found.start() - 1] != "\n":
            continue
        word = _word(found)
        if word == "action" and _word(following) == "action input":
            return found

        margin = _NUMBER.sub("1", found["margin"])
        is_own_margin = own_label.startswith(margin) and len(margin) >= own_indent
        is_comment_or_item = margin.strip("*_") != "" and not is_own_margin
        if is_comment_or_item or (found["word"].islower() and not own_label.islower()):
            continue
        if word in ("thought", "observation", "final answer"):
            return found
        if word == "question" and _word(following) == "thought":
            return found
        if word == "action" and _name_at(found.string, found.end()).lower() in names:
            return found
    return None
