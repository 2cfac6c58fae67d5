"""The `rollmill` command. Each command imports what it needs, so that `--help` is quick."""

import contextlib
import gc
import json
import os
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from rollmill._cli.exit_codes import FAILURE, SUCCESS, exit_codes
from rollmill._cli.formatting import (
    catalogue_text,
    comparison_text,
    episode_text,
    export_text,
    one_line,
    replay_text,
    stats_text,
)
from rollmill.core.errors import ConfigError, RollmillError, explain, locate
from rollmill.core.terminal import printable

if TYPE_CHECKING:
    from rollmill._cli.progress import Progress
    from rollmill.runtime.dataset.reader import StoredRun

_BUCKET_THREAD = "rollmill-store"  # the name of each thread that is in a call to a bucket

Run = Annotated[str, typer.Argument(help="A run's output folder, or its s3:// or gs:// URL.")]
ConfigFile = Annotated[str, typer.Argument(help="A YAML, TOML or JSON file.")]
PassReward = Annotated[float, typer.Option(help="The lowest total reward, or score of --pass-grader, that passes.")]
PassGrader = Annotated[str | None, typer.Option(metavar="NAME", help="The grader whose score alone decides a pass.")]
SkipDamaged = Annotated[bool, typer.Option("--skip-damaged", help="Skip damaged shards, and name them.")]
AllowDifferences = Annotated[
    bool, typer.Option("--allow-differences", help="Go on if a replay's observations differ, as timings do.")
]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a config key: limits.step_timeout=50.")
]

app = typer.Typer(
    help="Parallel agent rollouts on Ray, into a Parquet dataset.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they print local variables, and those can hold keys
    rich_markup_mode=None,
)


@contextlib.contextmanager
def _progress() -> Iterator["Progress"]:
    """For a command that runs users' code, whose prints must stay out of the results."""
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")  # it prints a stack trace on SIGTERM
    from rollmill._cli.progress import Progress

    progress = Progress()
    with contextlib.redirect_stdout(sys.stderr), contextlib.closing(progress):
        yield progress


def _print_version(is_asked: bool) -> None:
    if is_asked:
        import importlib.metadata

        print(f"rollmill {importlib.metadata.version('rollmill')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
def run(
    config: ConfigFile,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="PATH", help="The output folder or URL, in place of the config's."),
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Collect a config's episodes, or resume if its output exists."""
    with exit_codes(), _progress() as progress:
        from rollmill.runtime.config.loading import load_config

        loaded = load_config(config, overrides or (), output)

        # Only now, so that a mistake in the config is reported without waiting for Ray to load.
        from rollmill._api.run import execute
        from rollmill.core.execution.background_loop import run_blocking
        from rollmill.core.execution.garbage import collect_less_often

        collect_less_often()
        summary = run_blocking(lambda _: execute(loaded, progress))
    raise typer.Exit(SUCCESS if summary.complete and not summary.stopped else FAILURE)


@app.command()
def env(
    name: Annotated[str, typer.Argument(help="A registered name, file.py:Name or module:Name.")],
    max_steps: Annotated[int, typer.Option(min=1, help="Truncate the episode after this many steps.")] = 10,
    offline: Annotated[bool, typer.Option("--offline", help="Use a deterministic stand-in, not a model.")] = False,
    seed: Annotated[int | None, typer.Option(min=0, help="The seed for the environment's reset.")] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="An environment setting: id=CartPole-v1.")
    ] = None,
) -> None:
    """Play and print one episode, with the model in ROLLMILL_MODEL."""
    with exit_codes():
        from rollmill._api.rollout import play_named
        from rollmill.runtime.config.loading import apply_overrides

        try:
            with contextlib.redirect_stdout(sys.stderr):
                arguments = apply_overrides({}, settings or ())
                episode = play_named(name, arguments, max_steps, offline, seed)
        except RollmillError:
            raise
        except Exception as error:
            raise RollmillError(f"{explain(error)}{locate(error)}") from error
        print(episode_text(name, episode))


@app.command()
def check(
    config: ConfigFile,
    episodes: Annotated[int, typer.Option(min=1, help="How many episodes to play.")] = 3,
    allow_differences: AllowDifferences = False,
    overrides: Overrides = None,
) -> None:
    """Try a config on a few episodes in this process, and say what is wrong."""
    with exit_codes(), _progress():
        from rollmill._api.check import check
        from rollmill.runtime.config.loading import load_config

        loaded = load_config(config, overrides or (), needs_output=False)
        report = check(loaded, episodes=episodes, allow_differences=allow_differences)
    print(printable(str(report)))
    raise typer.Exit(SUCCESS if report.ok else FAILURE)


@app.command("list")
def list_names() -> None:
    """Show the environments, policies and graders, with their settings."""
    from rollmill._cli.catalogue import listing

    print(catalogue_text(listing()))


@app.command()
def schema() -> None:
    """Print the config's JSON Schema, for an editor."""
    from rollmill._cli.catalogue import config_schema

    print(json.dumps(config_schema(), indent=2))


def _open_run(run: str, skip_damaged: bool) -> "StoredRun":
    from rollmill.runtime.dataset.reader import StoredRun

    stored = StoredRun(run, skip_damaged)
    _warn_of_skipped(stored)
    return stored


def _warn_of_skipped(run: "StoredRun") -> None:
    for damage in run.skipped:
        print(f"warning: skipped, since {one_line(damage, 600)}", file=sys.stderr)


@app.command()
def stats(
    run: Run,
    other: Annotated[str | None, typer.Argument(help="A second run, to compare with the first task by task.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    pass_reward: PassReward = 1,
    pass_grader: PassGrader = None,
    by_id: Annotated[
        bool, typer.Option("--by-id", help="Pair two runs' tasks by id, even if their rows differ.")
    ] = False,
    skip_damaged: SkipDamaged = False,
) -> None:
    """Print a run's statistics, or compare two runs."""
    with exit_codes():
        from rollmill.runtime.analysis.paired_runs import compare
        from rollmill.runtime.analysis.stats import stats

        first = _open_run(run, skip_damaged)
        if other:
            if pass_reward != 1:
                raise ConfigError("--pass-reward does not apply to two runs, which are compared by their means")
            comparison = compare(first, _open_run(other, skip_damaged), by_id=by_id, pass_grader=pass_grader)
            print(json.dumps(comparison, indent=2) if as_json else comparison_text(comparison))
        else:
            figures = stats(first, pass_reward, pass_grader)
            print(json.dumps(figures, indent=2) if as_json else stats_text(figures))


@app.command()
def view(
    run: Annotated[str, typer.Argument(help="A run's output folder, a folder of runs, or its s3:// or gs:// URL.")],
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port on 127.0.0.1. By default, any free one.")] = 0,
    skip_damaged: SkipDamaged = False,
) -> None:
    """Serve a web page for browsing a run or a folder of runs, until interrupted."""
    with exit_codes():
        from rollmill._viewer.server import serve
        from rollmill.core.execution.background_loop import run_blocking
        from rollmill.runtime.analysis.browsing.catalog import Catalog

        def print_url(url: str) -> None:
            print(url, flush=True)

        with contextlib.closing(Catalog(run, skip_damaged)) as catalog:
            if catalog.is_one_run:
                _warn_of_skipped(catalog.index("").run)
            run_blocking(lambda _: serve(catalog, port, print_url))


@app.command()
def export(
    run: Annotated[list[str], typer.Argument(help="One run's output, or several.")],
    form: Annotated[
        str, typer.Option("--format", help="sft, dpo, tokens, transitions, minari, atif, episodes, tasks or run.")
    ],
    output: Annotated[
        str,
        typer.Option("--output", "-o", metavar="PATH", help="The .jsonl or .parquet file, or the folder, to write."),
    ],
    where: Annotated[
        str | None, typer.Option(metavar="SQL", help="A filter on episodes, such as: total_reward > 0.")
    ] = None,
    best: Annotated[int | None, typer.Option(min=1, metavar="K", help="Only each task's K best episodes.")] = None,
    test_share: Annotated[float | None, typer.Option(help="Split by task, into NAME-train and NAME-test.")] = None,
    include: Annotated[
        list[str] | None,
        typer.Option(metavar="REASON", help="Keep episodes left out as ungraded, cut_generation or fallback_action."),
    ] = None,
    settings: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="An llm policy setting, for rendering scripted episodes."),
    ] = None,
    tensors: Annotated[
        bool, typer.Option("--tensors", help="For transitions: pictures as tensor columns, which RLlib needs.")
    ] = False,
    pass_reward: PassReward = 1,
    pass_grader: PassGrader = None,
    skip_damaged: SkipDamaged = False,
) -> None:
    """Write a run in a format that a trainer loads."""
    with exit_codes():
        from rollmill.runtime.analysis.scores import PassRule
        from rollmill.runtime.config.loading import apply_overrides
        from rollmill.runtime.exports.export import export

        stored = [_open_run(output_of_run, skip_damaged) for output_of_run in run]
        policy = apply_overrides({}, settings or ())
        exported = export(
            stored,
            form,
            output,
            where=where,
            best=best,
            test_share=test_share,
            include=include or (),
            policy=policy,
            pass_rule=PassRule(pass_reward, pass_grader),
            as_tensors=tensors,
        )
        print(export_text(exported))


@app.command()
def replay(
    run: Run,
    config: Annotated[
        str | None, typer.Option(help="A config to take the environment, limits and resources from.")
    ] = None,
    video: Annotated[
        str | None, typer.Option(metavar="FILE", help="Replay only one episode, into an .mp4, .webm or .gif file.")
    ] = None,
    episode: Annotated[
        str | None, typer.Option(metavar="[ROUND/]TASK[/SAMPLE]", help="For --video. By default, the first.")
    ] = None,
    overrides: Overrides = None,
    skip_damaged: SkipDamaged = False,
) -> None:
    """Play a run's recorded actions again, and name the first difference. This runs the run's environment."""
    if video or episode:
        _make_video(run, video, episode, config, overrides or [], skip_damaged)
        return
    with exit_codes(), _progress() as progress:
        from rollmill._api.replay import replay
        from rollmill.core.execution.background_loop import run_blocking

        stored = _open_run(run, skip_damaged)
        comparison = run_blocking(lambda _: replay(stored, config, overrides or (), progress))
    print(replay_text(comparison))
    raise typer.Exit(SUCCESS if comparison.episodes == comparison.planned else FAILURE)


def _make_video(
    run: str, video: str | None, episode: str | None, config: str | None, overrides: list[str], skip_damaged: bool
) -> None:
    with exit_codes(), _progress():
        from rollmill._api.video import make_video
        from rollmill.core.execution.background_loop import run_blocking

        if not video:
            raise ConfigError("--episode is for --video")
        stored = _open_run(run, skip_damaged)
        summary = run_blocking(lambda _: make_video(stored, episode, video, config, overrides))
    print(summary)


@app.command()
def rescore(
    run: Run,
    config: Annotated[str, typer.Option(help="A file with the new graders.")],
    output: Annotated[str, typer.Option("--output", "-o", metavar="PATH", help="The new dataset's folder.")],
    allow_differences: AllowDifferences = False,
    overrides: Overrides = None,
    skip_damaged: SkipDamaged = False,
) -> None:
    """Grade a run again, into a new dataset, without running the policy."""
    with exit_codes(), _progress() as progress:
        from rollmill._api.rescore import rescore
        from rollmill.core.execution.background_loop import run_blocking

        stored = _open_run(run, skip_damaged)
        summary = run_blocking(
            lambda _: rescore(stored, config, output, overrides or (), progress, allow_differences=allow_differences)
        )
    raise typer.Exit(SUCCESS if summary.complete and not summary.stopped else FAILURE)


@app.command()
def verify(run: Run) -> None:
    """Check that a run's shards are whole, and hold each planned episode once."""
    with exit_codes():
        from rollmill.runtime.analysis.audit import verify

        audit = verify(run)
        for fault in audit.faults:
            print(f"fault: {one_line(fault, 1200)}")
        verdict = "not sound" if audit.faults else "sound"
        print(f"{verdict}: {audit.episodes:,} of {audit.planned:,} episodes, in {audit.shards:,} shard(s)")
    raise typer.Exit(FAILURE if audit.faults else SUCCESS)


def main() -> None:
    """The entry point of the `rollmill` command. It always ends the process."""
    try:
        app(prog_name="rollmill")
    except SystemExit as end:
        # On its way out, Arrow would wait for a call to a bucket that does not answer.
        if any(thread.name == _BUCKET_THREAD for thread in threading.enumerate()):
            sys.stdout.flush()
            os._exit(int(end.code or 0))
        gc.freeze()  # spares Python's last garbage collections, which are a noticeable part of a small run
        raise
