"""The base class of the export formats, and the one format that changes nothing."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from rollmill.environments.outcomes import Flag
from rollmill.runtime.analysis.database import Database
from rollmill.runtime.dataset.reader import StoredRun
from rollmill.runtime.dataset.row_decoder import episodes_in
from rollmill.runtime.dataset.schema import ShardKind, conform
from rollmill.runtime.exports.files import Output, Rows, table_file
from rollmill.runtime.exports.options import Options
from rollmill.runtime.exports.reasons import Reason
from rollmill.runtime.exports.selection import Choice, Selection
from rollmill.runtime.rollouts import Rollout

UNSAFE = (Reason.UNGRADED, Flag.CUT_GENERATION, Flag.FALLBACK_ACTION)
"""What makes an episode unsafe to train on, in any format."""

ORIGIN_COLUMNS = [("task_id", pa.string()), ("round", pa.int32()), ("task_index", pa.int64())]
RUN_ID = pa.field("run_id", pa.string())
"""The column that an export of several runs gains."""
SOURCE = pa.field("source", pa.string())
"""The column that an export of a mixture gains."""


class LeftOut(Exception):
    """A format cannot hold this episode."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason


class Format:
    """Turns chosen episodes into rows, and counts what it took. `export` makes one, in the user's process.

    A subclass sets `schema`, and writes either `rows_of` or `rows`.
    """

    schema: pa.Schema = None
    barred: tuple[str, ...] = UNSAFE
    """The flags that keep an episode out, and perhaps `Reason.UNGRADED`."""
    allowable: tuple[str, ...] = UNSAFE
    """Those of them that `--include` may let in."""
    wants_advantages = False
    wants_pairs = False
    """Whether it takes only the best and the worst episode of each group."""
    takes_several_runs = False
    gains_columns = False
    """Whether its rows get SOURCE for a mixture, and RUN_ID for several runs."""

    def __init__(self, run: StoredRun, options: Options) -> None:
        """Raises ConfigError if the run cannot be exported in this format, or with these options."""
        self.run = run
        self.options = options
        self.warning: str | None = None
        """For the user, once the export is written."""
        self.left_out: Counter[str] = Counter()
        # These two count only the episodes that are exported.
        self.flags: Counter[str] = Counter()
        self.stop_reasons: Counter[str] = Counter()
        self.later_calls = 0
        """Those of the exported calls that were not their episode's first."""
        self.joined_calls = 0
        """Those of them that went into the row of an earlier call."""

    def select(self, database: Database) -> Selection:
        """The episodes that pass `--where`, and are not barred. `export` calls this once, before `rows`."""
        barred = [reason for reason in self.barred if reason not in self.options.include]
        return Selection(self.run, database, self.options.where, barred)

    def open(self, path: Path) -> Output:
        """`export` calls this once for each output, before any rows. Raises ConfigError or OSError."""
        return table_file(path, self.schema)

    def rows(self, choice: Choice) -> Iterator[Rows]:
        """The rows of a batch of episodes, in chunks. `export` writes each chunk before it asks for the next.

        A chunk must be small once decoded, since a batch of compressed frames can stand for many gigabytes.
        """
        codecs = self.run.codecs
        episodes = episodes_in(choice.batch, codecs, lazy_frames=True)
        chunk: list[Any] = []
        for episode, advantage, is_best in zip(episodes, choice.advantages, choice.is_best, strict=True):
            try:
                rows = list(self.rows_of(episode, advantage, is_best))
            except LeftOut as left_out:
                self.left_out[left_out.reason] += 1
                continue
            if self.schema is not None and RUN_ID.name in self.schema.names:
                rows = [row | {RUN_ID.name: self.run.manifest.run_id} for row in rows]
            if self.schema is not None and SOURCE.name in self.schema.names:
                rows = [row | {SOURCE.name: episode.source} for row in rows]
            self.flags.update(episode.flags)
            self.stop_reasons[episode.stop_reason] += 1
            if codecs.has_frames:
                yield rows
            else:
                chunk += rows
        yield chunk

    def rows_of(self, episode: Rollout, advantage: float | None, is_best: bool) -> Iterator[Any]:
        """One episode's rows. Each of its frames is decoded when it is read.

        `rows` calls this. Raise LeftOut to skip the episode, or ConfigError to end the export.
        """
        raise NotImplementedError

    def count_joins(self, calls: int, rows: int) -> None:
        """Note that one episode's calls make this many rows."""
        self.later_calls += calls - 1
        self.joined_calls += calls - rows

    def count(self, batch: pa.RecordBatch) -> None:
        """Note that these episodes are exported. A subclass that overrides `rows` must call this."""
        self.flags.update(batch["flags"].flatten().to_pylist())
        self.stop_reasons.update(batch["stop_reason"].to_pylist())

    def close(self) -> None:
        """`export` calls this after the last rows or after an error, and before it reads the counts."""


def origin(episode: Rollout) -> dict[str, Any]:
    """The values of ORIGIN_COLUMNS."""
    return {"task_id": episode.task_id, "round": episode.round, "task_index": episode.task_index}


class Episodes(Format):
    """`episodes`: the run's own rows and columns, in one file. Compressed frames stay compressed."""

    barred = ()
    allowable = ()

    def __init__(self, run: StoredRun, options: Options) -> None:
        super().__init__(run, options)
        self.schema = run.schemas.stored[ShardKind.DATA]

    def rows(self, choice: Choice) -> Iterator[Rows]:
        self.count(choice.batch)
        yield conform(choice.batch, self.schema).cast(self.schema)
