"""The commands as real processes: what they import, print and leave behind."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

COMMAND = [sys.executable, "-m", "tff_clientdp"]
PATIENCE = 300


def imported_by(line, cwd):
    program = "import sys; from tff_clientdp.cli.main import main\n"
    program += f"try: main({line.split()})\nfinally: print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.split())


@pytest.mark.parametrize("line", ["--help", "calibrate --sampling-rate 1 --rounds 1 --epsilon 1"])
def test_planning_imports_no_tensorflow(line, tmp_path):
    assert "tensorflow" not in imported_by(line, tmp_path)


@pytest.mark.slow
def test_compare_needs_no_argument_and_its_private_models_learn(tmp_path):
    done = subprocess.run(
        [*COMMAND, "compare", "--json"], capture_output=True, text=True, cwd=tmp_path
    )
    accuracy = {run["label"]: run["accuracy"] for run in json.loads(done.stdout)["runs"]}
    assert min(accuracy["adaptive"], accuracy["fixed 0.1"]) > 0.8
    assert "clip norm" in done.stderr
    assert all("round " in line for line in done.stderr.splitlines() if line)
    assert len(list(tmp_path.glob("runs/*/figure.png"))) == 1


@pytest.mark.slow
def test_the_fast_engine_imports_no_tff(tmp_path):
    assert "tensorflow_federated" not in imported_by("train --rounds 1", tmp_path)


@pytest.mark.tff
@pytest.mark.parametrize("ending", [None, signal.SIGINT, signal.SIGKILL], ids=str)
@pytest.mark.slow
def test_no_tff_worker_outlives_the_program(tmp_path, ending):
    line = f"train --engine tff --clients 9 --noise-multiplier 30 --rounds {9999 if ending else 2}"
    process = psutil.Popen(
        [*COMMAND, *line.split(), "--out", tmp_path],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        # A test run in the background ignores SIGINT, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        workers, deadline = [], time.monotonic() + PATIENCE
        while not (workers and (ending is None or (tmp_path / "summary.json").exists())):
            assert process.poll() is None and time.monotonic() < deadline
            workers = process.children()
            time.sleep(0.05)
        if ending:
            process.send_signal(ending)
        output = process.communicate(timeout=PATIENCE)[0].decode()
    finally:
        if process.poll() is None:
            process.kill()
    _, alive = psutil.wait_procs(workers, timeout=5)
    assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)
    assert process.returncode == {None: 0, signal.SIGINT: 130, signal.SIGKILL: -9}[ending], output
    assert "Traceback" not in output
    assert ("To resume" in output) == (ending == signal.SIGINT)


@pytest.mark.slow
def test_tensorflow_starts_without_its_notices():
    environment = {name: v for name, v in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
    command = [sys.executable, "-c", "import tff_clientdp.backends.keras"]
    assert subprocess.run(command, env=environment, capture_output=True).stderr == b""
