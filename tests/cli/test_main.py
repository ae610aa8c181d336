"""The commands, called in this process."""

import json
import math

import pandas as pd
import pytest
import tensorflow as tf

from tff_clientdp.cli.main import main
from tff_clientdp.privacy.mechanisms.gaussian import Mechanism

ROW = "--clients 100 --clients-per-round 30 --delta 1e-3"


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(line, status=0):
        assert main(line.split()) == status
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in line else out + err

    return call


def test_epsilon(run):
    printed = run(f"epsilon {ROW} --noise-multiplier 1 --rounds 11 --json")
    assert printed["epsilon"] == pytest.approx(4.7699, abs=1e-3)
    assert (printed["accountant"], printed["noise_multiplier"], printed["rounds"]) == ("pld", 1, 11)
    assert "δ = 0.000999 at ε" in run(
        f"epsilon {ROW} --noise-multiplier 1 --rounds 11 --delta-at 4.771"
    )
    assert run(f"epsilon {ROW} --noise-multiplier 1,1,2 --json")["rounds"] == 3


def test_fixed_cohorts_explain_their_cost(run):
    line = "epsilon --population 1000000 --clients-per-round 2231 --sampling fixed --rounds 4000"
    printed = run(f"{line} --noise-multiplier 0.669 --delta 2.5119e-7")
    assert all(part in printed for part in ("ε = 30", "by 2C", "z = 1.338, which is 5"))


def test_calibrate(run):
    found = run(f"calibrate {ROW} --noise-multiplier 1 --epsilon 8 --accountant rdp --json")
    assert found["rounds"] == 21
    assert 1.99 < run("calibrate --sampling-rate 0.1 --rounds 9 --epsilon 2 --json")["epsilon"] <= 2


def test_no_guarantee_and_weak_ones_are_said_plainly(run):
    assert "no privacy guarantee" in run(f"epsilon {ROW} --noise-multiplier 0 --rounds 1")
    median = f"epsilon {ROW} --noise-multiplier 1 --rounds 11 --clipping median"
    assert "nominal ε = 4.77" in run(median)
    assert run(f"{median} --json")["epsilon"] is None
    weak = "epsilon --clients 100 --sampling-rate 1 --noise-multiplier 9 --rounds 1 --delta 0.1"
    assert "warning: δ = 0.1 is not below 1/100" in run(weak)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (
            "epsilon --clients 10 --clients-per-round 11 --noise-multiplier 1 --rounds 1",
            "clients_per",
        ),
        ("epsilon --sampling-rate 1 --noise-multiplier nan --rounds 1", "noise_multiplier"),
        ("epsilon --sampling-rate 1 --noise-multiplier 1 --rounds 1 --delta 1", "delta"),
        ("epsilon --sampling-rate 1 --rounds 1", "two of"),
        ("calibrate --sampling-rate 1 --rounds 1", "--epsilon"),
        ("train --data nowhere", "nowhere"),
        ("train --client-column id", "--label-column"),
        ("train --engine warp", "fast, tff"),
        ("train --clients 5 --clients-per-round 9", "at most"),
        ("compare --clipping median", "clip_norms"),
        ("compare --clip-norms 0", "clip_norm"),
        ("sweep --grid speed=1", "can vary"),
        ("sweep --grid rounds=a", "rounds=1,2"),
        ("audit --confidence 2", "confidence"),
        ("report .", "summary.json"),
    ],
)
def test_bad_input_exits_with_2_names_the_cause_and_leaves_nothing(run, tmp_path, line, cause):
    assert cause in run(line, status=2)
    assert not list(tmp_path.glob("runs/*"))


def test_train_writes_its_folder_and_report_reads_it(run, tmp_path):
    printed = run("train --clients 50 --rounds 3 --epsilon 2 --out here --json")
    assert printed == json.loads((tmp_path / "here/summary.json").read_bytes())
    assert {"epsilon", "delta", "accountant", "noise_multiplier", "rounds", "accuracy"} <= set(
        printed
    )
    rounds = pd.read_csv(tmp_path / "here/rounds.csv")
    assert rounds[["round", "epsilon", "clip_norm", "accuracy"]].notna().all(axis=None)
    assert math.isclose(rounds["epsilon"].iloc[-1], printed["epsilon"])
    assert "elsewhere/report.html" in run("report here --out elsewhere")
    assert "trusted" in (tmp_path / "elsewhere/report.html").read_text()


def test_a_table_trains_in_one_command(run, tmp_path):
    rows = [f"p{row // 2};{row % 2}.5;{'yes' if row % 2 else 'no'}" for row in range(1000)]
    (tmp_path / "visits.csv").write_text("\n".join(["Patient;Dose;Cured", *rows]))
    line = "train --data visits.csv --client-column patient --label-column cured --seed 0 --json"
    assert run(line)["accuracy"] > 0.9


def test_sweep(run):
    printed = run("sweep --clients 20 --rounds 1 --grid clip-norm=1,2 --json")
    assert [each["clip_norm"] for each in printed["runs"]] == [1, 2]


@pytest.mark.slow
def test_the_audit_exits_with_1_when_it_refutes_the_claim(run, monkeypatch, tmp_path):
    line = "audit --clients 10 --rounds 1 --sampling-rate 1 --epsilon 1 --canaries 99 --seed 0"
    assert "Lower bound" in run(f"{line} --out fine")
    assert (tmp_path / "fine/audit.png").exists()
    monkeypatch.setattr(Mechanism, "weigh", lambda _, state, n: (tf.ones_like(n), n[..., :1] * 0))
    assert "REFUTED" in run(line, status=1)
