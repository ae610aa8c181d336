"""Kills a seeded run at random moments, and checks that it ends exactly as an unbroken one."""

import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from common import parser

import tff_clientdp as cdp


def start(out: Path, rounds: int) -> subprocess.Popen:
    flags = f"--model mlp --server-optimizer adam --averaging 0.9 --rounds {rounds} --seed 0"
    flags += " --noise-multiplier 2 --clients-per-round 30 --quiet"
    command = [sys.executable, "-m", "tff_clientdp", "train", *flags.split(), "--out", str(out)]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL)


def summary(out: Path) -> dict:
    path = out / "summary.json"
    return json.loads(path.read_bytes()) if path.exists() else {"rounds": 0}


def kill_at_random(out: Path, rounds: int, rng: random.Random) -> None:
    """Lets most attempts save once first, so that most kills fall in training."""
    before, process = summary(out)["rounds"], start(out, rounds)
    waits_for_a_save = not before or rng.random() < 0.8
    while waits_for_a_save and summary(out)["rounds"] == before and process.poll() is None:
        time.sleep(0.02)
    time.sleep(rng.uniform(0, 0.6 if waits_for_a_save else 5))
    process.kill()
    process.wait()
    print(f"killed with {summary(out)['rounds']} of {rounds} rounds saved", flush=True)


def outcome(out: Path) -> tuple:
    weights = cdp.load_model(out).keras.get_weights()
    return (
        np.concatenate(weights, axis=None).tobytes(),
        summary(out),
        (out / "rounds.csv").read_bytes(),
    )


if __name__ == "__main__":
    kills, rounds = (2, 600) if parser(__doc__).parse_args().quick else (20, 4000)
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, broken, rng = Path(scratch, "unbroken"), Path(scratch, "broken"), random.Random(0)
        for _ in range(kills):
            kill_at_random(broken, rounds, rng)
        if start(broken, rounds).wait() or start(unbroken, rounds).wait():
            sys.exit("A run failed.")
        if outcome(broken) != outcome(unbroken):
            sys.exit("The runs differ.")
        epsilon = summary(broken)["epsilon"]
        print(f"After {kills} kills, the weights, every round and ε = {epsilon} are identical.")
