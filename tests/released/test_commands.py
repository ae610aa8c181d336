"""A script written against release 0.1.0's commands, flags, exit statuses and JSON."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from tff_clientdp.cli.main import main

from .cases import VISITS, command

pytestmark = pytest.mark.usefixtures("blank_pictures")

SHORT = "--clients 40 --rounds 2 --noise-multiplier 1"
PRIVACY = """clients rounds noise-multiplier epsilon delta clients-per-round sampling-rate sampling
    accountant clipping json"""
RUN = f"""{PRIVACY} data examples-per-client partition dirichlet-alpha validation client-column
    label-column test-data test-fraction task classes categorical-columns ignore-columns decimal
    date-order clip-norm target-quantile clip-learning-rate model hidden batch-size local-epochs
    client-learning-rate client-learning-rate-decay server-optimizer server-learning-rate
    server-momentum averaging eval-every diagnostics seed engine workers ray out quiet"""
FLAGS = {
    "train": f"{RUN} tensorboard",
    "compare": f"{RUN} tensorboard clip-norms repeats",
    "sweep": f"{RUN} tensorboard grid repeats",
    "audit": f"{RUN} canaries confidence",
    "epsilon": f"{PRIVACY} delta-at",
    "calibrate": PRIVACY,
    "report": "out json",
}
SHARED_KEYS = {"epsilon", "delta", "accountant", "noise_multiplier", "rounds"}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", FLAGS)
def test_each_command_keeps_its_flags(name, capsys):
    with pytest.raises(SystemExit) as stopped:
        main([name, "--help"])
    shown = capsys.readouterr().out
    assert stopped.value.code == 0
    assert set(FLAGS[name].split()) <= set(re.findall(r"--([a-z-]+)", shown))
    assert "--data" not in shown or "fashion-mnist" in re.sub(r"\s", "", shown)


def test_the_package_runs_as_a_module():
    ran = subprocess.run([sys.executable, "-m", "tff_clientdp", "--help"], capture_output=True)
    assert ran.returncode == 0 and b"calibrate" in ran.stdout


def test_epsilon_and_calibrate(capsys):
    given = "--clients 100 --clients-per-round 30 --noise-multiplier 1 --delta 1e-3"
    printed = command(f"epsilon {given} --rounds 11 --delta-at 4.77")
    assert printed.keys() >= SHARED_KEYS | {"no_guarantee", "nominal_epsilon", "sampling"}
    assert printed["epsilon"] == pytest.approx(4.77, rel=2e-3)
    assert printed["delta_at_epsilon"] == pytest.approx(1e-3, rel=0.02)
    printed = command(f"epsilon {given} --rounds 11 --sampling fixed")
    assert printed["epsilon"] == pytest.approx(31.7, rel=2e-3)
    printed = command(f"epsilon {given} --rounds 11 --clipping median")
    assert printed["epsilon"] is None
    assert printed["nominal_epsilon"] == pytest.approx(4.77, rel=2e-3)
    assert command(f"calibrate {given} --epsilon 8 --accountant rdp")["rounds"] == 21
    printed = command("calibrate --sampling-rate 1 --epsilon 2 --rounds 10")
    assert printed.keys() >= SHARED_KEYS and 1.99 < printed["epsilon"] <= 2
    assert main(argv=["epsilon", "--sampling-rate", "1", "--noise-multiplier", "4,2"]) == 0
    assert "ε = " in capsys.readouterr().out


def test_train_takes_every_setting_and_prints_its_summary():
    settings = {
        "rounds": 2,
        "epsilon": 8,
        "delta": 1e-4,
        "accountant": "moments",
        "sampling_rate": 0.25,
        "sampling": "poisson",
        "clipping": "adaptive",
        "clip_norm": 0.3,
        "target_quantile": 0.6,
        "clip_learning_rate": 0.1,
        "model": "mlp",
        "batch_size": 10,
        "local_epochs": 2,
        "client_learning_rate": 0.05,
        "client_learning_rate_decay": 0.9,
        "server_optimizer": "sgd",
        "server_learning_rate": 0.5,
        "server_momentum": 0.5,
        "averaging": 0.5,
        "eval_every": 1,
    }
    printed = command(
        "train --data digits --clients 40 --examples-per-client 6 --partition dirichlet "
        "--dirichlet-alpha 0.3 --validation --noise-multiplier 3,2 --hidden 5,4 --diagnostics "
        "--seed 0 --engine fast --workers 1 --tensorboard --quiet",
        *(f"--{name.replace('_', '-')}={value}" for name, value in settings.items()),
    )
    (out,) = Path("runs").iterdir()
    assert printed == json.loads((out / "summary.json").read_text())
    assert printed.keys() >= SHARED_KEYS and 0 <= printed["accuracy"] <= 1
    settings |= {"noise_multiplier": [3, 2], "hidden": [5, 4], "diagnostics": True}
    assert settings.items() <= printed["settings"].items()
    assert any((out / "tensorboard").iterdir())
    assert command("report", out)["epsilon"] == printed["epsilon"]


def test_train_takes_a_table_with_its_own_test_data():
    visits = pd.read_csv(VISITS)
    visits[:120].to_csv("train.tsv", sep="\t", index=False)
    visits[120:].drop(columns="patient").to_csv("test.csv", index=False)
    printed = command(
        "train --data train.tsv --test-data test.csv --client-column patient --label-column cost "
        "--task regression --categorical-columns city --ignore-columns outcome --decimal . "
        "--date-order dmy --rounds 2 --noise-multiplier 1 --out run --no-protect-everyone"
    )
    assert printed["clients"] == 60 and printed["rmse"] > 0


def test_a_sweep_with_a_failed_run_ends_with_1(capsys):
    words = (
        "sweep --client-column patient --label-column outcome --classes well,ill "
        "--test-fraction 0.3 --noise-multiplier 2,1 --repeats 1 --out swept --json "
        "--no-protect-everyone --grid clipping=fixed --grid clients-per-round=5,6;999,999"
    )
    assert main([*words.split(), "--data", str(VISITS)]) == 1
    printed = json.loads(capsys.readouterr().out)
    assert printed.keys() >= SHARED_KEYS and len(printed["failures"]) == 1
    assert [run["clients_per_round"] for run in printed["runs"]] == [[5, 6]]


@pytest.mark.parametrize(
    "words",
    [
        "train --rounds -1",
        "train --data absent.csv --client-column id --label-column label",
        "report absent",
    ],
)
def test_bad_input_ends_with_2(words, capsys):
    assert main(words.split()) == 2
    assert "error" in capsys.readouterr().err


def test_an_interruption_ends_with_130():
    Path("stopped.py").write_text("def network():\n    raise KeyboardInterrupt\n")
    assert main(f"train {SHORT} --model stopped.py:network --out run".split()) == 130


@pytest.mark.tff
def test_train_runs_on_the_tff_engine():
    plan = f"{SHORT} --clients-per-round 2"
    printed = command(f"train {plan} --seed 0 --engine tff --out run")
    assert printed["epsilon"] == command(f"epsilon {plan}")["epsilon"]
