"""Reads which option of a multiple-choice question a reply picks."""

import re

from rollmill.environments.answers.hedges import guesses_below

MAX_CHARACTERS_SEARCHED = 2000

_DECORATION = re.compile(r"[*_`$]|\\(?:text\w{0,2}|math[a-z]{2})\{|[{}]")
_ALONE = re.compile(r"(?:(?i:option|choice) )?[(\[]?([A-Za-z])[)\]]?[.:]?")
_OPTION_LABEL = re.compile(r"(?:(?<![\w(])\(([A-Z])\)|(?:^|(?<=[\s,;]))([A-Z])(?:\)|[.:](?=\s)| - ))")
_STATED = re.compile(
    r"""
    (?i:
        (?: \b (?:answer|option|choice) \ (?:is|would\ be|must\ be) :? \s
          | \b I (?:\ would|\ will|'d|'ll)? \ (?:pick|choose|select|go\ with) :? \s
          | "answer" \s* : \s* "
        )
        (?:option\ |choice\ )?
    )
    (?: \( ([A-Za-z]) \) | (?! [AI]\ (?!because|since|as\b)[a-z] | I' ) ([A-Z]) (?![\w-]) )
    """,
    re.VERBOSE,
)
_CALLED_CORRECT = re.compile(
    r"""
    (?: ^ | (?<=[.!:,]\ ) ) (?i: (?:so|thus|therefore|hence|only|I\ think)\ )? (?i: option\ | choice\ )?
    (?<! \b[A-Z],\ ) \(? ([A-Z]) \)?
    \ is\ (?: correct | right | the\ (?:correct\ |right\ |best\ )?(?:answer|option|choice) )
    (?= [.!,:] | $ | \ because | \ since )
    """,
    re.VERBOSE | re.MULTILINE,
)
_SECOND_GUESS = re.compile(
    r"""
    (?<! \b[A-Z]\ ) (?<! \b[A-Z],\ ) (?<! \([A-Z]\)\ )     # "not A or C" is about other options than the pick
    \b (?i: or | maybe | perhaps | possibly | (?:could|might|may)\ (?:also\ )?be ) ,? \ (?i: option\ | choice\ )?
    (?: \( ([A-Z]) \) | (?! [AI]\ [a-z] ) ([A-Z]) (?![\w'-]) )
    """,
    re.VERBOSE,
)
_LEADING = re.compile(r"([B-HJ-Z]|[AI](?=,| because| since| \())(?![\w'-])")
_ANOTHER_OPTION = re.compile(r"\)?,?\s*(?:or|and|/|,|&)?\s*(?:\([A-Za-z]\)|[B-HJ-Z]\b|[AI](?![\w']| [a-z]))")


def only_letter(text: str) -> str | None:
    """The upper-case letter of a text that holds nothing else, as `B`, `(b)` or `**B.**` does."""
    found = _ALONE.fullmatch(_DECORATION.sub("", text).strip())
    return found[1].upper() if found else None


def chosen_letter(text: str, *, is_marked: bool) -> str | None:
    """The option that the text picks. None if it picks none, or hedges between several."""
    if letter := only_letter(text):
        return letter
    plain = _DECORATION.sub("", text[-MAX_CHARACTERS_SEARCHED:]).strip()

    verdicts = list(_CALLED_CORRECT.finditer(plain))
    statements = [*_STATED.finditer(plain), *verdicts]
    if statements:
        last = max(statements, key=lambda statement: statement.start())
        calls_several_correct = last in verdicts and len({verdict[1] for verdict in verdicts}) > 1
        return None if calls_several_correct else _unless_hedged(last)

    if letter := _letter_on_first_line(text):
        return letter

    # An option that is written out, as in "B. Otter". A reply that goes through several has not picked one.
    labels = list(_OPTION_LABEL.finditer(plain))
    if labels and labels[0].start() == 0:
        letters = {label[1] or label[2] for label in labels}
        return _unless_hedged(labels[0]) if len(letters) == 1 else None

    leading = _LEADING.match(plain) if is_marked else None
    return _unless_hedged(leading) if leading else None


def _letter_on_first_line(text: str) -> str | None:
    """A letter alone, above its explanation. None if the next line has a second guess, or any line another letter."""
    lines = [line for line in text.splitlines() if line.strip()]
    letter = only_letter(lines[0]) if len(lines) > 1 else None
    if letter is None or any(only_letter(line) not in (None, letter) for line in lines):
        return None
    is_hedged = _SECOND_GUESS.match(lines[1].strip(" (")) is not None
    return None if is_hedged else letter


def _unless_hedged(found: re.Match[str]) -> str | None:
    letter = next(group for group in found.groups() if group).upper()
    rest_of_line = found.string[found.end() :].partition("\n")[0]
    guesses = {guess[1] or guess[2] for guess in _SECOND_GUESS.finditer(rest_of_line)}
    lines_below = guesses_below(found.string, found.end() + len(rest_of_line))
    guesses |= {line["guess"].upper() for line in lines_below if line["guess"].isalpha()}
    if guesses - {letter} or _ANOTHER_OPTION.match(rest_of_line):
        return None
    return letter
