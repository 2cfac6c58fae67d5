"""Structured logs. Each event carries the run, actor and episode in which it happened."""

import logging
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import structlog
from structlog.typing import EventDict, FilteringBoundLogger, Processor

from rollmill.core.redaction import redact


@dataclass(frozen=True, slots=True)
class LogDestination:
    """Where log lines go, and the fields that each gets. The driver and each worker set their own."""

    write: Callable[[str], None]
    fields: Mapping[str, Any]


# Context variables, not structlog's global configuration: that belongs to the program which calls rollmill.
current_destination: ContextVar[LogDestination | None] = ContextVar("destination", default=None)
current_episode: ContextVar[tuple[int, int, int] | None] = ContextVar("episode", default=None)


def _add_context(logger: object, method: str, event: EventDict) -> EventDict:
    fields: dict[str, Any] = {}
    destination = current_destination.get()
    if destination is not None:
        fields.update(destination.fields)
    episode = current_episode.get()
    if episode is not None:
        fields["episode"] = episode_label(episode)
    fields.update(event)
    return fields


def episode_label(key: tuple[int, int, int]) -> str:
    """An episode's key as `round/task_index/sample`."""
    return "/".join(map(str, key))


def format_event(event: Mapping[str, Any]) -> str:
    """A log line's event and details, for a person."""
    title = str(event.get("event")).replace("_", " ")
    sentence_keys = ("error", "cause", "effect", "advice")
    unlabelled_keys = ("event", "level", "timestamp", "run", *sentence_keys)
    details = [f"{key} {value}" for key, value in event.items() if key not in unlabelled_keys and value != "driver"]
    clauses = [", ".join(details), *map(event.get, sentence_keys)]
    text = "; ".join(str(clause) for clause in clauses if clause)
    return f"{title}: {text}" if text else title


class _Writer:
    """structlog calls it with each finished line. Outside a run, lines go to the standard library's logging."""

    def msg(self, line: str) -> None:
        line = redact(line)
        destination = current_destination.get()
        if destination is None:
            logging.getLogger("rollmill").info(line)
        else:
            destination.write(line)

    # structlog calls the method that is named after the level.
    debug = info = warning = error = critical = exception = msg


_PROCESSORS: list[Processor] = [
    _add_context,
    structlog.processors.add_log_level,
    structlog.processors.TimeStamper(fmt="iso", utc=True),
    structlog.processors.format_exc_info,
    structlog.processors.JSONRenderer(),
]

log: FilteringBoundLogger = structlog.wrap_logger(
    _Writer(), _PROCESSORS, structlog.make_filtering_bound_logger(logging.INFO), cache_logger_on_first_use=True
)


def capture_structlog() -> None:
    """Send what users' code logs through structlog to the same place. Only for processes that rollmill owns."""
    structlog.configure(processors=_PROCESSORS, logger_factory=lambda *_: _Writer())
