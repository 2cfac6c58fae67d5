"""Dates, times and colours as a person writes them, turned into what an input of that type holds. Pure functions."""

import contextlib
import re
from dataclasses import dataclass
from datetime import datetime

from rollmill.core.errors import InvalidAction

# Pages are opened in American English, so a field shows the month first.
_DATES = ("%Y-%m-%d", "%m/%d/%Y", "%Y/%m/%d", "%B %d %Y", "%b %d %Y", "%d %B %Y", "%d %b %Y")
_TIMES = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M %p", "%I:%M%p", "%I:%M:%S %p", "%I %p", "%I%p")
_DATES_AND_TIMES = tuple(f"{date}{gap}{time}" for date in _DATES for gap in " T" for time in _TIMES)
_MONTHS = ("%Y-%m", "%m/%Y", "%B %Y", "%b %Y")
_WEEK = re.compile(r"(?P<year>\d{4})-W(?P<week>\d\d?)|week (?P<shown_week>\d\d?) (?P<shown_year>\d{4})", re.I | re.A)
_COLOUR = re.compile(r"#[0-9a-f]{6}", re.I)
_NUMBER = re.compile(r"-?(\d+(\.\d+)?|\.\d+)(e[-+]?\d+)?", re.I | re.A)


@dataclass(frozen=True, slots=True)
class _Form:
    """How an error describes what a type of input takes."""

    noun: str
    example: str


FORMS = {
    "date": _Form("a date", "2031-04-09 or 04/09/2031"),
    "time": _Form("a time", "14:30 or 02:30 PM"),
    "datetime-local": _Form("a date and a time", "2031-04-09T14:30 or 04/09/2031 02:30 PM"),
    "month": _Form("a month", "2031-04 or April 2031"),
    "week": _Form("a week", "2031-W15 or Week 15, 2031"),
    "color": _Form("a colour", "#ff8800"),
    "range": _Form("a number", "5"),
}
"""The types of input that hold a value and not the keys that were pressed. The browser blanks one that does not fit."""


def value_for(input_type: str, text: str) -> str:
    """The value in the form that HTML requires. Raises InvalidAction, which gives that form, if it has none."""
    words = " ".join(text.replace(", ", " ").split())
    if not words and input_type not in ("color", "range"):
        return ""
    with contextlib.suppress(ValueError):
        return _converted(input_type, words)
    form = FORMS[input_type]
    raise InvalidAction(f"Nothing was typed: this field takes {form.noun}, such as {form.example}")


def _converted(input_type: str, text: str) -> str:
    match input_type:
        case "date":
            return _parsed(text, _DATES).date().isoformat()
        case "time":
            return _time_of(_parsed(text, _TIMES))
        case "datetime-local":
            moment = _parsed(text, _DATES_AND_TIMES)
            return f"{moment.date().isoformat()}T{_time_of(moment)}"
        case "month":
            return _parsed(text, _MONTHS).date().isoformat()[:-3]
        case "week" if week := _WEEK.fullmatch(text):
            year = int(week["year"] or week["shown_year"])
            number = int(week["week"] or week["shown_week"])
            datetime.fromisocalendar(year, number, 1)  # raises if the year has no such week
            return f"{year:04}-W{number:02}"
        case "color" if _COLOUR.fullmatch(text):
            return text.lower()
        case "range" if _NUMBER.fullmatch(text):
            return text
    raise ValueError(text)


def _parsed(text: str, formats: tuple[str, ...]) -> datetime:
    for one in formats:
        with contextlib.suppress(ValueError):
            return datetime.strptime(text, one)
    raise ValueError(text)


def _time_of(moment: datetime) -> str:
    if moment.microsecond:
        return moment.time().isoformat("milliseconds")
    return moment.time().isoformat("seconds" if moment.second else "minutes")
