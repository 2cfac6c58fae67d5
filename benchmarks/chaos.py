"""A run on a cluster of namespaces under many SIGKILLs, compared with an undisturbed one. Needs iproute2."""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))

from support import s3
from support.chaos import Project, shake
from support.cluster import GUEST, Cluster
from support.tools import cli_process, content

KINDS = ["actor", "writer", "node", "driver", "node with rows", "sink"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--s3", action="store_true", help="write to SeaweedFS, which the nodes reach too")
    options = parser.parse_args()
    kinds = (KINDS * options.faults)[: options.faults]
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        project = Project(folder, tasks=400 * options.faults, large_rows=True)
        undisturbed = folder / "undisturbed"
        cli_process("run", project.config, "--output", undisturbed).check_returncode()

        started = time.monotonic()
        cluster = stack.enter_context(Cluster(project.folder, "--include-dashboard=false"))
        if options.s3:
            cluster.plug_in()
            (folder / "store").mkdir()
            stack.enter_context(s3.serving(folder / "store", GUEST))
            cluster.variables |= {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
            project.output = "s3://runs/chaos"
        struck = shake(project, cluster, kinds, options.seed)

        print(f"{struck.total()} faults in {time.monotonic() - started:.0f} s: {dict(struck)}")
        for event in ("run_started", "actor_lost", "writer_lost", "shard_written", "episode_failed"):
            print(f"{event}: {len(project.events(event))}")
        print(f"episodes lost with a node: {sum(event['episodes'] for event in project.events('rows_lost'))}")
        print(f"writers reached the output: {[event['reaches_output'] for event in project.events('writer_started')]}")
        retried = sum(attempts > 1 for attempts in content(project.output)["attempts"].to_pylist())
        print(f"episodes marked as retried: {retried}")
        audit = cli_process("verify", project.output)
        is_equal = project.equals(undisturbed)
        print(f"{audit.stdout}equal to the undisturbed run: {is_equal}")
    sys.exit(audit.returncode or not is_equal)


if __name__ == "__main__":
    main()
