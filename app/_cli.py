"""The `rollmill` command. Each command imports what it needs, so that `--help` is quick."""

import contextlib
import json
import os
import signal
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from rollmill._printing import episode_text, one_line, printable, stats_text, summary_text
from rollmill.environments.errors import ConfigError, RollmillError, explain, locate
from rollmill.environments.secrets import redact

app = typer.Typer(
    help="Parallel agent rollouts on Ray, into a Parquet dataset.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they print local variables, and those can hold keys
    rich_markup_mode=None,
)


class _Terminated(KeyboardInterrupt):
    pass


def _terminate(*_: object) -> None:
    # `timeout` sends it twice, and the second would cut the saving short.
    signal.signal(signal.SIGTERM, lambda *_: None)
    raise _Terminated


@contextlib.contextmanager
def _exit_codes() -> Iterator[None]:
    signal.signal(signal.SIGTERM, _terminate)
    try:
        yield
    except RollmillError as error:
        print(f"error: {printable(redact(str(error)))}", file=sys.stderr)
        raise typer.Exit(2 if isinstance(error, ConfigError) else 1) from None
    except KeyboardInterrupt as error:
        raise typer.Exit(143 if isinstance(error, _Terminated) else 130) from None


@app.command()
def run(
    config: Annotated[str, typer.Argument(help="A YAML, TOML or JSON file.")],
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="PATH", help="In place of the config's.")
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a key, as in limits.max_steps=50.")
    ] = None,
) -> None:
    """Collect a config's episodes, or resume if its output exists."""
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")  # it prints a stack trace on SIGTERM
    with _exit_codes():
        from rollmill.runtime.config_file import load_config

        loaded = load_config(config, overrides or (), output)

        from rollmill._progress import Progress
        from rollmill._running import execute
        from rollmill.environments.lanes import run_blocking

        progress = Progress()
        try:
            with contextlib.redirect_stdout(sys.stderr), contextlib.closing(progress):
                summary = run_blocking(lambda _: execute(loaded, progress))
        finally:
            if progress.summary:
                print(summary_text(progress.summary), flush=True)
    raise typer.Exit(0 if summary.complete else 1)


@app.command()
def env(
    name: Annotated[str, typer.Argument(help="A registered name, file.py:Name or module:Name.")],
    max_steps: Annotated[int, typer.Option(min=1, help="Cut the episode after this many steps.")] = 10,
    offline: Annotated[bool, typer.Option("--offline", help="Let a deterministic stand-in play.")] = False,
    seed: Annotated[int | None, typer.Option(min=0, help="For the environment's reset.")] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="For its constructor, as in id=CartPole-v1.")
    ] = None,
) -> None:
    """Play and print one episode, with the model in ROLLMILL_MODEL."""
    with _exit_codes():
        from rollmill._playing import play_named
        from rollmill.runtime.config_file import apply_overrides

        try:
            with contextlib.redirect_stdout(sys.stderr):
                episode = play_named(name, apply_overrides({}, settings or ()), max_steps, offline, seed)
        except RollmillError:
            raise
        except Exception as error:
            raise RollmillError(f"{explain(error)}{locate(error)}") from error
        print(episode_text(name, episode))


@app.command()
def stats(
    run: Annotated[str, typer.Argument(help="A run's output folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Print a run's figures."""
    with _exit_codes():
        from rollmill.runtime.dataset.stats import stats

        figures = stats(run)
        print(json.dumps(figures, indent=2) if as_json else stats_text(figures))


@app.command()
def verify(run: Annotated[str, typer.Argument(help="A run's output folder.")]) -> None:
    """Check that a run's shards are whole, and hold each planned episode once."""
    with _exit_codes():
        from rollmill.runtime.dataset.audit import verify

        audit = verify(run)
        for fault in audit.faults:
            print(f"fault: {one_line(fault, 1200)}")
        verdict = "not sound" if audit.faults else "sound"
        print(f"{verdict}: {audit.episodes:,} of {audit.planned:,} episodes, in {audit.shards:,} shard(s)")
    raise typer.Exit(1 if audit.faults else 0)


def main() -> None:
    app(prog_name="rollmill")
