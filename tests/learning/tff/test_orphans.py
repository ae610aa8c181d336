import subprocess
import sys
import time
from pathlib import Path

import pytest

# It forks to pay for its imports once: the child is killed, and then the parent ends normally.
# In each, one worker starts before the factory is made, and one after, in the user's own context.
PROGRAM = """
import glob, os, signal
import tensorflow_federated as tff
from tff_clientdp import ClientDPFactory

signal.signal(signal.SIGINT, signal.SIG_IGN)
if is_parent := os.fork():
    os.wait()
tff.backends.native.set_sync_local_cpp_execution_context()
count = tff.federated_computation(lambda: tff.federated_sum(tff.federated_value(1, tff.CLIENTS)))
count()
own = tff.backends.native.create_sync_local_cpp_execution_context(default_num_clients=3)
with tff.framework.get_context_stack().install(own):
    ClientDPFactory(1, 10)
    assert count() == 3
children = [open(path).read() for path in glob.glob("/proc/self/task/*/children")]
print("children", *children, flush=True)
if not is_parent:
    os.kill(os.getpid(), signal.SIGKILL)
"""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.slow
def test_no_worker_outlives_a_program_that_never_asks_for_one():
    # An orphan would hold the pipe open, and this would time out.
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True, timeout=180)
    killed, ended = (line.split()[1:] for line in output.splitlines() if "children" in line)
    assert min(len(killed), len(ended)) >= 2
    deadline = time.monotonic() + 10
    while any(map(is_running, killed + ended)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, killed + ended))
