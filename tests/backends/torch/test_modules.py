"""A user's own PyTorch module."""

import random

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import tff_clientdp as cdp
from tff_clientdp.cli.main import main

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.usefixtures("blank_pictures"),
]
QUIET = cdp.Execution(progress=False)
PLAIN = {"clipping": "none", "server_momentum": 0, "sampling_rate": 1}
OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, 0.05),
    "nesterov": lambda weights: torch.optim.SGD(weights, 0.05, 0.9, nesterov=True),
    "adam": lambda weights: torch.optim.Adam(weights, 0.05),
    "rmsprop": lambda weights: torch.optim.RMSprop(weights, 0.05),
    "adagrad": lambda weights: torch.optim.Adagrad(weights, 0.05),
}


def network(input_shape, outputs, last=nn.Identity):
    torch.manual_seed(0)
    first = nn.Linear(input_shape[0], 7).requires_grad_(False)
    hidden = nn.Linear(7, 5, bias=False), nn.BatchNorm1d(5), nn.Tanh()
    return nn.Sequential(first, *hidden, nn.Linear(5, outputs), last())


def trained(data, model=network, out=None, **settings):
    return cdp.train(data, cdp.Settings(model=model, **settings), out=out, execution=QUIET)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_without_privacy_one_client_trains_as_in_plain_pytorch(population, optimizer):
    data, module = population([40]), network((6,), 3)
    for _ in range(2):
        steps = OPTIMIZERS[optimizer](module.parameters())
        for _ in range(3):
            steps.zero_grad()
            outputs = module(torch.tensor(data.features))
            nn.functional.cross_entropy(outputs, torch.tensor(data.labels).long()).backward()
            steps.step()
    steps = {"client_optimizer": optimizer, "client_learning_rate": 0.05, "local_epochs": 3}
    results = trained(data, rounds=2, **steps, **PLAIN)
    ours, first = results.model.torch.state_dict(), network((6,), 3).state_dict()
    for name, values in module.state_dict().items():
        if values.is_floating_point():
            torch.testing.assert_close(ours[name], values, atol=2e-4, rtol=1e-3)
            assert name.startswith("0.") or not torch.allclose(first[name], values, atol=1e-3)
    outputs = module.eval()(torch.tensor(data.test_features))
    loss = nn.functional.cross_entropy(outputs, torch.tensor(data.test_labels).long())
    assert results.summary["log_loss"] == pytest.approx(loss.item(), rel=2e-3)


def test_a_module_that_gives_probabilities_learns_the_same(blobs):
    def with_softmax(input_shape, outputs):
        return network(input_shape, outputs, lambda: nn.Softmax(1))

    one, other = (trained(blobs, each, rounds=3, **PLAIN) for each in (network, with_softmax))
    found = [each.model.predict_proba(blobs.test_features) for each in (one, other)]
    np.testing.assert_allclose(*found, atol=1e-4)


def test_each_client_has_its_own_state_and_random_numbers(blobs):
    seen = []

    class Watching(nn.Linear):
        calls = 0

        def forward(self, rows):
            self.calls += 1
            if self.training and len(rows) == 5:
                seen.append((self.calls, torch.rand(1).item(), random.random(), np.random.rand()))
            return super().forward(rows)

    for _ in range(2):
        trained(blobs, lambda: Watching(6, 3), rounds=1, seed=0, sampling_rate=1)
    calls, *draws = np.transpose(seen)
    assert len(set(calls)) == 1 and seen[:40] == seen[40:]
    assert [len(set(each)) for each in draws] == [40] * 3


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"clipping": "median"},
        {"correlation": "blt"},
        {"trust": "distributed"},
        {"fedprox": 0.1},
    ],
    ids=str,
)
def test_it_learns_under_each_mechanism(population, settings):
    results = trained(population([4] * 300), rounds=8, client_learning_rate=0.3, seed=0, **settings)
    assert results.summary["accuracy"] > 0.8 > 0.5 > results.summary["constant"]["accuracy"]


def test_a_table_trains_resumes_and_predicts_from_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    x = np.random.default_rng(0).normal(size=1200)
    pd.DataFrame({"id": np.arange(1200) // 2, "x": x, "y": 50 + 9 * x}).to_csv("t.csv", index=False)
    # The frozen layer is random, so a resumed run must bring its own back.
    layers = "nn.Linear(input_shape[0], 6).requires_grad_(False), nn.LazyLinear(outputs)"
    code = "from torch import nn\ndef build(input_shape, outputs):\n    return nn.Sequential({})"
    (tmp_path / "own.py").write_text(code.format(layers))
    line = "train --data t.csv --client-column id --label-column y --model own.py:build --out run"
    assert main([*line.split(), "--rounds", "10"]) == 0
    assert main([*line.split(), "--rounds", "25", "--epsilon", "14"]) == 0
    predict = ["predict", "run", "--data", "t.csv", "--out", "out.csv"]
    assert main(predict) == 2 and "holds weights, and no code" in capsys.readouterr().err
    assert main([*predict, "--model", "own.py:build"]) == 0
    assert np.std(pd.read_csv("out.csv")["prediction"] - 50 - 9 * x) < 3
    assert not (tmp_path / "run/model.keras").exists()


class Indirect(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.layer, self.shift = nn.Linear(6, 3), torch.randn(3) * (how == "random")
        self.block = (lambda rows: self.layer(rows)) if how == "lambda" else self.layer
        if how == "hook":
            self.layer.register_forward_hook(lambda *given: setattr(self, "last", given[1]))

    def forward(self, rows):
        return self.block(rows) + self.shift


def test_a_batch_of_one_trains_and_only_an_embedding_alone_gets_integers(blobs, tmp_path):
    results = trained(blobs, rounds=10, batch_size=4, **PLAIN)
    assert results.summary["accuracy"] > 0.8

    def of_tokens():
        return nn.Sequential(nn.Embedding(4, 3), nn.Flatten())

    tokens = np.arange(120) % 3
    data = cdp.from_arrays(tokens, tokens, np.arange(120), test=(tokens, tokens))
    trained(data, of_tokens, tmp_path, rounds=20, client_learning_rate=3, **PLAIN)
    assert cdp.load_model(tmp_path, model=of_tokens).predict(np.arange(3)).tolist() == [0, 1, 2]


class Averaging(nn.Linear):
    def __init__(self):
        super().__init__(6, 3)
        self.register_buffer("mean", torch.zeros(6))

    def forward(self, rows):
        self.mean += rows.mean(0) * self.training
        return super().forward(rows)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (Averaging, "Training changes mean"),
        (lambda: Indirect("lambda"), "Make it a method"),
        (lambda: Indirect("hook"), "Make it a method"),
        (lambda: Indirect("random"), "register_buffer"),
        (
            lambda: nn.Sequential(nn.Linear(6, 3), nn.Tanh(), nn.Dropout(inplace=True)),
            "with a gradient",
        ),
        (lambda: nn.Linear(9, 3), "must take examples of shape"),
        (lambda: nn.Linear(6, 8), r"this data needs \(3,\)"),
        (lambda: nn.Linear(6, 3).requires_grad_(False), "no trainable weights"),
    ],
)
def test_what_cannot_be_trained_as_meant_is_refused(blobs, model, cause):
    with pytest.raises(cdp.InputError, match=cause):
        trained(blobs, model)


def test_the_audit_finds_about_the_claim(blobs):
    settings = cdp.Settings(model=network, rounds=1, sampling_rate=1, epsilon=4, seed=0)
    found = cdp.audit(blobs, settings, canaries=800, execution=QUIET)
    assert not found.refuted and 3.2 < found.summary["estimate"] < 4.8
