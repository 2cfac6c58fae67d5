"""One export, from the options to the files."""

import contextlib
import hashlib
import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollmill.core.errors import ConfigError, RollmillError, suggest
from rollmill.runtime.analysis.database import scratch_database
from rollmill.runtime.analysis.scores import PassRule
from rollmill.runtime.dataset.reader import StoredRun
from rollmill.runtime.exports.atif import Atif
from rollmill.runtime.exports.chat_images import ImagesFound, with_images_column
from rollmill.runtime.exports.chats import Chats, Dpo, Sft
from rollmill.runtime.exports.files import Output
from rollmill.runtime.exports.format import RUN_ID, SOURCE, Episodes, Format
from rollmill.runtime.exports.minari import Minari
from rollmill.runtime.exports.options import Options
from rollmill.runtime.exports.reasons import Reason
from rollmill.runtime.exports.run_copy import RunCopy
from rollmill.runtime.exports.selection import Choice, Selection
from rollmill.runtime.exports.task_file import TaskExport
from rollmill.runtime.exports.tokens import Tokens
from rollmill.runtime.exports.transitions import Transitions

FORMATS: dict[str, type[Format]] = {
    "sft": Sft,
    "dpo": Dpo,
    "tokens": Tokens,
    "transitions": Transitions,
    "minari": Minari,
    "atif": Atif,
    "episodes": Episodes,
    "tasks": TaskExport,
    "run": RunCopy,
}
_ADVICE: dict[str, str] = {
    Reason.NO_TOKEN_IDS: "tokens needs a run of the llm or the agent policy with capture_tokens",
    Reason.NOT_IN_A_PAIR: "dpo needs groups in which rewards differ",
    Reason.IMAGE_AFTER_PROMPT: "TRL's DPO takes images only in the prompt",
}
_EXTENSION_OR_VERSION = re.compile(r"(\.\w+|-v\d+)$")


@dataclass(frozen=True, slots=True)
class Exported:
    """What an export wrote. `flags` and `stop_reasons` count only the episodes that are in it."""

    rows: dict[Path, int]
    episodes: int
    left_out: dict[str, int]
    flags: dict[str, int]
    stop_reasons: dict[str, int]
    missing: int
    """Planned episodes that the run does not have."""
    later_calls: int
    joined_calls: int


def export(
    source: StoredRun | Sequence[StoredRun],
    name: str,
    output: str,
    *,
    where: str | None = None,
    best: int | None = None,
    test_share: float | None = None,
    include: Sequence[str] = (),
    policy: Mapping[str, Any] | None = None,
    pass_rule: PassRule | None = None,
    as_tensors: bool = False,
) -> Exported:
    """Write the runs in the named format. The command line calls this, in its own process.

    Raises ConfigError for bad options, a faulty run or an empty result, and RollmillError if writing fails.
    """
    runs = [source] if isinstance(source, StoredRun) else source
    options = Options(
        where=where,
        best=best,
        test_share=test_share,
        include=include,
        policy=policy or {},
        pass_rule=pass_rule or PassRule(),
        as_tensors=as_tensors,
    )
    _check_options(name, options, len(runs))
    formats = _make_formats(FORMATS[name], runs, options)
    paths = _output_paths(runs, output, test_share)
    try:
        exported = _write(formats, paths)
    except ImagesFound:
        formats = _make_formats(FORMATS[name], runs, options)
        for export_format in formats:
            export_format.schema = with_images_column(export_format.schema)
        exported = _write(formats, paths)
    for warning in {export_format.warning for export_format in formats if export_format.warning}:
        logging.getLogger("rollmill").warning(warning)
    return exported


def _check_options(name: str, options: Options, run_count: int) -> None:
    """Refuses an option that is meant for another format. A format refuses those that only it cannot take."""
    if name not in FORMATS:
        raise ConfigError(f'unknown format "{name}". {suggest(name, FORMATS)}')
    format_class = FORMATS[name]
    if options.as_tensors and format_class is not Transitions:
        raise ConfigError("--tensors is for the format transitions")
    if options.policy and not issubclass(format_class, Chats):
        raise ConfigError("--set is for sft and dpo, where it says how scripted episodes are rendered")
    if options.pass_rule != PassRule() and format_class is not TaskExport:
        raise ConfigError("--pass-reward and --pass-grader are for the format tasks")

    allowable = [str(reason) for reason in format_class.allowable]
    if unknown := sorted(set(options.include) - set(allowable)):
        raise ConfigError(f'{name} cannot include "{unknown[0]}". {suggest(unknown[0], allowable)}')

    if run_count > 1 and not format_class.takes_several_runs:
        others = ", ".join(other for other in FORMATS if FORMATS[other].takes_several_runs)
        raise ConfigError(f"{name} takes one run; several can be exported as {others}")
    if run_count > 1 and options.best:
        raise ConfigError("--best cannot be used with several runs")


def _make_formats(format_class: type[Format], runs: Sequence[StoredRun], options: Options) -> list[Format]:
    """One for each run. They share the widest of their schemas, with columns that tell their rows apart."""
    run_ids = [run.manifest.origin or run.manifest.run_id for run in runs]
    for run, run_id in zip(runs, run_ids, strict=True):
        if run_ids.count(run_id) > 1:
            raise ConfigError(f"{run.folder} is given twice, or is a copy or a rescore of another of the runs")

    formats = [format_class(run, options) for run in runs]
    if format_class.gains_columns:
        schema = max((export_format.schema for export_format in formats), key=len)
        if any(run.manifest.parts for run in runs):
            schema = schema.append(SOURCE)
        if len(runs) > 1:
            schema = schema.append(RUN_ID)
        for export_format in formats:
            export_format.schema = schema
    return formats


def _write(formats: list[Format], paths: list[Path]) -> Exported:
    """There is a format for each run, and the first one opens the outputs."""
    try:
        with contextlib.ExitStack() as drafts:
            with contextlib.ExitStack() as writing:
                for export_format in formats:
                    writing.callback(export_format.close)
                outputs = []
                for path in paths:
                    opened = _open(formats[0], path)
                    drafts.callback(opened.discard)
                    writing.callback(opened.close)
                    outputs.append(opened)
                selections = [_write_run(export_format, outputs) for export_format in formats]
            left_out = _total(one.left_out for one in selections) + _total(one.left_out for one in formats)
            _publish(outputs, left_out)
    except OSError as error:
        raise RollmillError(f"the export could not be written: {error}") from None
    totals = [selection.total for selection in selections]
    planned = [export_format.run.manifest.plan.episodes for export_format in formats]
    return Exported(
        rows={written.path: written.row_count for written in outputs},
        episodes=sum(totals) - left_out.total(),
        left_out={str(reason): count for reason, count in left_out.most_common()},
        flags=dict(_total(one.flags for one in formats)),
        stop_reasons=dict(_total(one.stop_reasons for one in formats)),
        missing=sum(max(0, plan - total) for plan, total in zip(planned, totals, strict=True)),
        later_calls=sum(one.later_calls for one in formats),
        joined_calls=sum(one.joined_calls for one in formats),
    )


def _total(counters: Iterable[Counter[str]]) -> Counter[str]:
    return sum(counters, Counter())


def _output_paths(runs: Sequence[StoredRun], output: str, test_share: float | None) -> list[Path]:
    """One path, or those of the train set and the test set."""
    path = Path(output).expanduser()
    if "://" in output or not path.name:
        raise ConfigError(f'the output must be a local path, not "{output}"')
    if any(run.folder.is_local and path.resolve().is_relative_to(Path(run.folder.root).resolve()) for run in runs):
        raise ConfigError(f"the output {path} is inside the run; choose a place outside it")
    if test_share is None:
        return [path]
    if not 0 < test_share < 1:
        raise ConfigError(f"--test-share must be between 0 and 1, not {test_share:g}")
    names = [_EXTENSION_OR_VERSION.sub(rf"-{side}\1", path.name) for side in ("train", "test")]
    return [path.with_name(name) for name in names]


def _open(export_format: Format, path: Path) -> Output:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return export_format.open(path)
    except OSError as error:
        raise ConfigError(f"the output {path} cannot be written: {error.strerror or error}") from None


def _write_run(export_format: Format, outputs: list[Output]) -> Selection:
    """Returns the selection, for its counts."""
    options = export_format.options
    with scratch_database() as database:
        selection = export_format.select(database)
        choices = selection.choose(
            options.best, advantages=export_format.wants_advantages, pairs=export_format.wants_pairs
        )
        for choice in choices:
            parts = [choice] if options.test_share is None else _split(choice, options.test_share)
            for output, part in zip(outputs, parts, strict=True):
                if part is not None:
                    _write_part(export_format, part, output)
    return selection


def _write_part(export_format: Format, choice: Choice, output: Output) -> None:
    for rows in export_format.rows(choice):
        if len(rows):
            output.write(rows)
            output.row_count += len(rows)


def _split(choice: Choice, test_share: float) -> Sequence[Choice | None]:
    """The episodes for the train set, and those for the test set. None stands for no episodes."""
    train_rows: list[int] = []
    test_rows: list[int] = []
    for row, task_id in enumerate(choice.batch["task_id"].to_pylist()):
        side = test_rows if _is_test_task(task_id, test_share) else train_rows
        side.append(row)
    return [choice.take(rows) if rows else None for rows in (train_rows, test_rows)]


def _is_test_task(task_id: str, test_share: float) -> bool:
    """By a hash of the task's id, so that a task is on the same side in every export of every run."""
    digest = hashlib.blake2b(task_id.encode(), digest_size=8).digest()
    return int.from_bytes(digest) < test_share * 2**64


def _publish(outputs: list[Output], left_out: Counter[str]) -> None:
    """Publishes none of the outputs if any is empty."""
    empty = [output.path.name for output in outputs if not output.row_count]
    if len(empty) == len(outputs):
        raise ConfigError(_why_nothing(left_out))
    if empty:
        raise ConfigError(f"no task falls in {empty[0]}; there are too few for that --test-share")
    for output in outputs:
        output.publish()


def _why_nothing(left_out: Counter[str]) -> str:
    counts = ", ".join(f"{reason} {count:,}" for reason, count in left_out.most_common())
    cause = f"all were left out ({counts})" if counts else "the run has no episodes"
    advice = "".join(f"; {_ADVICE[reason]}" for reason in left_out if reason in _ADVICE)
    return f"there is nothing to export: {cause}{advice}"
