"""Separates a model's answer from the thinking that a server with no reasoning parser leaves before it."""

import re
from dataclasses import dataclass

from rollmill.policies.models.responses import Reply
from rollmill.policies.transcript import reasoning_of


@dataclass(frozen=True, slots=True)
class _Form:
    """How one family of models marks its thinking. Both are regular expressions with no groups."""

    opening: str
    closing: str


def _tag(name: str) -> _Form:
    return _Form(f"<(?i:{name})>", f"</(?i:{name})>")


_HARMONY_HEADER = r"(?:<\|start\|>assistant)?<\|channel\|>"
_FORMS = (
    _tag("think"),  # DeepSeek, Qwen, GLM and most others
    _tag("seed:think"),  # Seed-OSS
    _tag("thinking"),  # this and the next two are also what prompts ask for
    _tag("reasoning"),
    _tag("thought"),
    _Form(r"\[THINK\]", r"\[/THINK\]"),  # Magistral
    _Form("◁think▷", "◁/think▷"),  # Kimi
    _Form(r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),  # Command
    _Form(r"<\|begin_of_thought\|>", r"<\|end_of_thought\|>"),  # OpenThinker
    _Form(r"<\|channel>thought", r"<channel\|>"),  # Gemma
    _Form(r"(?!)", r"\[BEGIN FINAL RESPONSE\]"),  # Apriel, whose template always opens the thinking
    _Form(  # Harmony, of gpt-oss
        _HARMONY_HEADER + "(?:analysis|commentary)",
        _HARMONY_HEADER + r"final ?(?:<\|constrain\|>)?\w{0,20}<\|message\|>",
    ),
    _Form(r"\Aanalysis(?=(?:We|The|User|Need|Let|I)\b)", "assistantfinal"),  # the same, with special tokens dropped
)
# What some of those families put around the answer.
_ANSWER_OPENINGS = ("<|START_RESPONSE|>", "<|START_TEXT|>", "<|begin_of_solution|>")
_ANSWER_CLOSINGS = (
    "<|return|>",
    "<|end|>",
    "<|END_RESPONSE|>",
    "<|END_TEXT|>",
    "<|end_of_solution|>",
    "[END FINAL RESPONSE]",
)

_OPENING = re.compile("|".join(f"({form.opening})" for form in _FORMS))
_CLOSINGS = [re.compile(form.closing) for form in _FORMS]
_ANY_TAG = re.compile("|".join(f"{form.opening}|{form.closing}" for form in _FORMS))
_QUOTATION = (
    r"^[ \t]*+```[^`\n]*+\n(?>(?:(?![ \t]*+```)[^\n]*+\n)*)[ \t]*+```+[ \t\r]*+$"
    r"|(?<!`)`[^`\n]++`(?!`)"
    r'|(?<![\w\\])[rbf]?"(?>(?:[^"\\\n]++|\\.)*)"(?!\w)'
    r"|(?<!\w)[rbf]?'[^'\n]*+'(?!\w)"
)
_QUOTATION_OR_TAG = re.compile(rf"{_QUOTATION}|(?P<tag>{_ANY_TAG.pattern})", re.MULTILINE)
_SPACE = re.compile(r"\s*")
_OPENING_QUOTE = re.compile(r"[\s(\[=:,>][\"'`]")
_WORD_BEFORE = re.compile(r"[A-Za-z,] ")
_SENTENCE_GOES_ON = re.compile(r" [a-z]|[.,;](?!\d)")
_STRUCTURED_ANSWER = re.compile(r"\A\s*+(?:\{|<(?!answer>))|Action Input\W{0,2}:|Final Answer\W{0,2}:")


def answer_of(reply: Reply) -> str:
    """A reply's text without its thinking. Empty if the model never got beyond thinking."""
    text = reply.text
    reasoning = reasoning_of(reply.message).strip()
    if not reasoning:
        return without_thinking(text)

    if opening := _OPENING.match(reasoning):
        reasoning = reasoning[opening.end() :].lstrip()
    if reply.is_cut and text.strip() == reasoning:  # the server found no end to the thinking, and sent it as both
        return ""
    is_repeated = text.lstrip().startswith(reasoning)
    return without_thinking(text, has_ended=not is_repeated)


def without_thinking(text: str, has_ended: bool = False) -> str:
    """The answer in a text. `has_ended` says that the server has already taken the thinking out."""
    if not _ANY_TAG.search(text) and not text.startswith(_ANSWER_OPENINGS):
        return text
    start = _after_blocks(text, 0)
    answer = _after_later_thinking(text[start:], has_ended or start > 0)
    if answer == text and not text.startswith(_ANSWER_OPENINGS):
        return text
    return _unwrapped(answer.lstrip())


def _after_blocks(text: str, position: int) -> int:
    """Where the blocks of thinking that begin at `position` end. One that is never closed takes all the text."""
    while True:
        space = _SPACE.match(text, position)
        assert space
        opening = _OPENING.match(text, space.end())
        if opening is None:
            return position
        assert opening.lastindex
        closings = _CLOSINGS[opening.lastindex - 1].finditer(text, opening.end())
        closing = next((found for found in closings if not _is_between_quotes(found)), None)
        if closing is None:
            return len(text)
        position = closing.end()


def _after_later_thinking(text: str, has_ended: bool) -> str:
    """Deals with thinking that does not open the text: the chat template opened it, or some words came first."""
    tags = (found for found in _QUOTATION_OR_TAG.finditer(text) if found["tag"] and not _is_in_sentence(found))
    tag = next(tags, None)
    if tag is None:
        return text
    before = text[: tag.start()]

    if not _OPENING.match(text, tag.start()):
        after = text[_after_blocks(text, tag.end()) :]
        has_own_line = before.endswith("\n") and after.startswith("\n") and bool(after.strip())
        is_closed_again = has_own_line or not before.strip()
        return after if is_closed_again or not has_ended else text

    if has_ended or _STRUCTURED_ANSWER.search(before):
        return text
    after = text[_after_blocks(text, tag.start()) :]
    if after.strip():
        return after
    stands_apart = before.rstrip(" ").endswith(("\n", ".", "!")) or next(tags, None) is not None
    return before.rstrip() if stands_apart else text


def _is_between_quotes(tag: re.Match[str]) -> bool:
    """Inside thinking only this counts as quoting, since its quotes and fences need not be balanced."""
    before = tag.string[max(tag.start() - 2, 0) : tag.start()]
    return bool(_OPENING_QUOTE.fullmatch(before)) and tag.string.startswith(before[1], tag.end())


def _is_in_sentence(tag: re.Match[str]) -> bool:
    """As in "end it with </think> and answer"."""
    before = tag.string[max(tag.start() - 2, 0) : tag.start()]
    return bool(_WORD_BEFORE.fullmatch(before) and _SENTENCE_GOES_ON.match(tag.string, tag.end()))


def _unwrapped(answer: str) -> str:
    for opening in _ANSWER_OPENINGS:
        answer = answer.removeprefix(opening).lstrip()
    for closing in _ANSWER_CLOSINGS:
        if answer.rstrip().endswith(closing):
            answer = answer.rstrip().removesuffix(closing).rstrip()
    return answer
