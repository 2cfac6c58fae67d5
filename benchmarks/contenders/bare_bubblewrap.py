"""Episodes of bubblewrap calls, each episode in a new folder. Usage: EPISODES IN_FLIGHT COMMAND..."""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from stopwatch import report

SANDBOX = """
    bwrap --unshare-all --unshare-user --disable-userns --die-with-parent --as-pid-1 --cap-drop ALL
    --ro-bind /usr /usr --symlink usr/bin /bin --symlink usr/lib /lib --symlink usr/lib64 /lib64
    --proc /proc --dev /dev --tmpfs /tmp --chdir /work --clearenv --setenv PATH /usr/bin
"""


def play(episode: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for command in sys.argv[3:]:
            line = [*SANDBOX.split(), "--bind", folder, "/work", "--remount-ro", "/", "bash", "--norc", "-c", command]
            subprocess.run(line, stdin=subprocess.DEVNULL, capture_output=True, start_new_session=True, check=True)


with ThreadPoolExecutor(int(sys.argv[2])) as threads:
    began = time.time()
    report(began, len(list(threads.map(play, range(int(sys.argv[1]))))))
