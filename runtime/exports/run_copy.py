"""`run`: a new run that holds the chosen rows. Running its config on it plays the others again."""

import os
import uuid
from functools import partial
from pathlib import Path

import pyarrow as pa
from msgspec.structs import replace

from rollmill.core.errors import ConfigError
from rollmill.runtime.dataset.folder import STAGING, RunFolder
from rollmill.runtime.dataset.manifest import RunState
from rollmill.runtime.dataset.reader import StoredRun
from rollmill.runtime.dataset.schema import ShardKind
from rollmill.runtime.dataset.shards import write_shard
from rollmill.runtime.dataset.sink import SHARD_BYTES
from rollmill.runtime.exports.files import Output, Rows
from rollmill.runtime.exports.format import Episodes
from rollmill.runtime.exports.options import Options


class RunCopy(Episodes):
    """It keeps the source's format, columns and spending, and leaves out its errors and logs."""

    def __init__(self, run: StoredRun, options: Options) -> None:
        if options.test_share is not None:
            raise ConfigError("--test-share cannot be used with run")
        if run.manifest.is_collected:
            raise ConfigError("a Collector's output has no plan to finish; use --format episodes")
        if run.manifest.is_rescored:
            raise ConfigError("a rescored run cannot be resumed by its config; use --format episodes")
        super().__init__(run, options)

    def open(self, path: Path) -> Output:
        if path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise ConfigError(f"the output {path} exists; choose a new folder")
        return _RunFolderOutput(path, self.run)


class _RunFolderOutput(Output):
    """A draft folder, which gets its `run.json` last."""

    def __init__(self, path: Path, source: StoredRun) -> None:
        super().__init__(path)
        self._source = source
        self._pending: list[pa.RecordBatch] = []
        self._pending_bytes = 0
        self._shard_count = 0
        self._folder = RunFolder(self._draft.make_folder())

    def write(self, rows: Rows) -> None:
        assert not isinstance(rows, list)
        self._pending.append(rows)
        self._pending_bytes += rows.nbytes
        if self._pending_bytes >= SHARD_BYTES:
            self._write_shard()

    def _write_shard(self) -> None:
        batches = self._pending
        self._pending = []
        self._pending_bytes = 0
        self._shard_count += 1
        name = f"{ShardKind.DATA}/00000000-kept-{self._shard_count:05d}.parquet"  # sorts before those of a resume
        self._folder.publish(name, partial(write_shard, batches))

    def publish(self) -> None:
        if self._pending:
            self._write_shard()
        source = self._source.manifest
        stored = self._source.schemas.stored[ShardKind.DATA]
        manifest = replace(
            source,
            run_id=uuid.uuid4().hex[:12],
            state=RunState.COMPLETE if self.row_count == source.plan.episodes else RunState.INCOMPLETE,
            stopped=None,
            origin=source.origin or source.run_id,
            # Without what a later version listed, which was not read.
            columns=stored.names,
            call_fields=stored.field("calls").type.value_type.names if "calls" in stored.names else [],
        )
        self._folder.write_manifest(manifest)
        (self._draft.path / STAGING).rmdir()
        os.rename(self._draft.path, self.path)
