"""Clears up after a worker whose program has died."""

import os
import subprocess
import sys

# It starts first, and is told the worker's id later, so that no death falls in between.
_SCRIPT = """
import os, shutil, signal, sys, time
try:
    worker = int(input())
    while os.getppid() == int(sys.argv[1]):
        os.kill(worker, 0)
        time.sleep(0.1)
    os.kill(worker, signal.SIGKILL)
finally:
    for folder in sys.argv[2:]:
        shutil.rmtree(folder)
"""


class Watcher:
    """A process of its own, as nothing in ours runs after `kill -9`.

    Linux's PR_SET_PDEATHSIG wouldn't do: it removes no folder, and fires when the thread that
    started the worker ends.
    """

    def __init__(self, *folders: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _SCRIPT, str(os.getpid()), *folders],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert self._process.stdin is not None
        self._pipe = self._process.stdin

    def watch(self, worker: int) -> None:
        self._pipe.write(b"%d\n" % worker)

    def end(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()
