"""The committer: the one authority on what is written. It lives in the driver, which alone needs the output."""

import asyncio
import copy
import time
import uuid
from collections.abc import Coroutine
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rollmill.core.logging import log
from rollmill.core.redaction import redact
from rollmill.runtime.dataset.folder import RunFolder
from rollmill.runtime.dataset.piles import Piles
from rollmill.runtime.dataset.schema import ShardKind
from rollmill.runtime.dataset.writers import DriverWriter, Parcel, ShardEncoder, ShardWriter
from rollmill.runtime.plan import Written
from rollmill.runtime.totals import Totals

SHARD_BYTES = 64 * 2**20  # before compression; about twice this waits for each node
MAX_WAITING_IN_DRIVER = 128 * 2**20  # over all nodes
MAX_WRITES = 16  # at once, and no more than one for each node
MIN_FLUSH_INTERVAL_S = 5.0
MAX_FLUSH_INTERVAL_S = 50.0
WARN_OF_SLOW_SHARD_S = 30.0


class Sink:
    """Takes rows, drops any second copy of an episode, has its `writer` stage shards, and commits them.

    The recorder calls it on the driver's event loop. Its methods wait while the output is behind, and raise nothing:
    after a failed write, `failure` says why, and no more is written.
    """

    def __init__(
        self, folder: RunFolder, encoders: dict[ShardKind, ShardEncoder], written: Written, totals: Totals
    ) -> None:
        self._folder = folder
        self._encoders = encoders
        self._written = written
        self.encoder = encoders[ShardKind.DATA]
        self.writer: ShardWriter = DriverWriter(folder, self.encoder)
        """A run on a cluster sets another."""
        self.totals = totals
        """Of all the episodes that have come."""
        self.saved = copy.deepcopy(totals)
        """Of those that are known to be in the folder."""
        self.write_seconds: list[float] = []
        self.failure: str | None = None
        self.name = f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:6]}"
        """The start of each of its files' names. No other start of the run has the same."""
        self._piles = Piles()
        self._errors: list[bytes] = []
        self._error_bytes = 0
        self._shard_count = 0
        self._opened_at = time.monotonic()
        self._flushed_at = self._opened_at
        self._writes: set[asyncio.Task[None]] = set()
        self._line = asyncio.Lock()
        """Callers wait for room in turn, so that the end of a write wakes one of them and not thousands."""

    async def add_episodes(self, parcel: Parcel) -> None:
        is_first = self._written.mark_keys(parcel.keys)
        for fresh in [parcel] if is_first.all() else self._first_copies(parcel, is_first):
            self.totals.include(fresh.totals)
            if not self.failure:
                self._piles.add(fresh)
        if self._is_full(parcel.node):
            async with self._line:
                await self._make_room(parcel.node)

    def _is_full(self, node: str | None) -> bool:
        return self._piles.size_on(node) >= SHARD_BYTES or self._piles.size_in_driver >= MAX_WAITING_IN_DRIVER

    async def _make_room(self, node: str | None) -> None:
        while self._is_full(node):
            if len(self._writes) < self._most_writes:
                self._start(self._write_episodes(self._piles.take_shard(SHARD_BYTES)))
            else:
                await asyncio.wait(self._writes, return_when=asyncio.FIRST_COMPLETED)

    def _first_copies(self, parcel: Parcel, is_first: NDArray[np.bool_]) -> list[Parcel]:
        if parcel.rows_on_node:  # they cannot be filtered here
            self._play_again(parcel, parcel.keys[is_first])
            return []
        table = pa.Table.from_batches(map(self.encoder.read, parcel.rows)).filter(is_first)
        return [Parcel.of_batch(batch) for batch in table.to_batches() if batch.num_rows]

    def _play_again(self, parcel: Parcel, keys: NDArray[np.int64]) -> None:
        left = parcel.rows_on_node
        assert left and left.play_again
        self._written.unmark(keys)
        wanted = set(map(tuple, keys.tolist()))
        left.play_again([job for job in left.jobs if job.key in wanted])

    async def add_errors(self, batch: pa.RecordBatch) -> None:
        if self.failure:
            return
        self._errors.append(batch.serialize().to_pybytes())
        self._error_bytes += len(self._errors[-1])
        if self._error_bytes >= SHARD_BYTES:
            await self.flush()

    @property
    def _most_writes(self) -> int:
        return min(max(len(self._piles.nodes), 1), MAX_WRITES)

    @property
    def is_due(self) -> bool:
        """Often at first, so that results can be looked at; then seldom, so that a night leaves few shards."""
        now = time.monotonic()
        interval = (now - self._opened_at) / 10
        interval = min(max(interval, MIN_FLUSH_INTERVAL_S), MAX_FLUSH_INTERVAL_S)
        return now - self._flushed_at >= interval and len(self._writes) <= self._most_writes

    async def flush(self, *, wait: bool = True) -> None:
        """Start to write all that waits. With `wait`, return once it is written, or lost, or writing has failed."""
        self._flushed_at = time.monotonic()
        while self._piles:
            self._start(self._write_episodes(self._piles.take_shard(SHARD_BYTES)))
        if self._errors:
            self._start(self._write_errors(self._errors))
            self._errors = []
            self._error_bytes = 0
        if wait and self._writes:
            await asyncio.wait(self._writes)

    def _start(self, write: Coroutine[Any, Any, None]) -> None:
        async def run() -> None:
            try:
                if not self.failure:
                    await write
            except Exception as error:
                self.fail(error)
            finally:
                write.close()
                self._writes.discard(task)

        task = asyncio.create_task(run())
        self._writes.add(task)

    async def _write_episodes(self, parcels: list[Parcel]) -> None:
        started = time.monotonic()
        warning = asyncio.get_running_loop().call_later(WARN_OF_SLOW_SHARD_S, _warn_of_slow_shard)
        try:
            staged = await self.writer.stage(parcels)
        finally:
            warning.cancel()
        for parcel in staged.lost:
            self.totals.exclude(parcel.totals)
            self._play_again(parcel, parcel.keys)
        if staged.lost:
            episodes = sum(len(parcel.keys) for parcel in staged.lost)
            log.warning("rows_lost", episodes=episodes, cause="their node died, so they are played again")
        if staged.draft is None:
            return
        shard = await self._commit(staged.draft, ShardKind.DATA)
        lost = set(staged.lost)
        kept = [parcel for parcel in parcels if parcel not in lost]
        for parcel in kept:
            self.saved.include(parcel.totals)
        self.write_seconds.append(time.monotonic() - started)
        log.info("shard_written", shard=shard, rows=sum(len(parcel.keys) for parcel in kept))
        await asyncio.to_thread(self._folder.write_card)

    async def _write_errors(self, rows: list[bytes]) -> None:
        draft = await asyncio.to_thread(self._folder.stage, partial(self._encoders[ShardKind.ERRORS].write, rows))
        log.info("shard_written", shard=await self._commit(draft, ShardKind.ERRORS))
        await asyncio.to_thread(self._folder.write_card)

    async def _commit(self, draft: str, kind: ShardKind) -> str:
        self._shard_count += 1
        shard = f"{kind}/{self.name}-{self._shard_count:05d}.parquet"
        await asyncio.to_thread(self._folder.commit, draft, shard)
        return shard

    def fail(self, error: Exception) -> None:
        """Write no more. The first cause is the one that is kept."""
        if self.failure is None:
            self.failure = redact(f"the output could not be written: {error}")


def _warn_of_slow_shard() -> None:
    cause = f"a node or the output has taken over {WARN_OF_SLOW_SHARD_S:g} s"
    log.warning("waiting_for_a_shard", cause=cause, effect="its episodes are not saved yet, and the run may pause")
