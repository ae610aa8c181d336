"""Times pfl for benchmark.py: prints each workload's seconds a round. Needs torch and pfl."""

import json
import sys
import time

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data import FederatedDataset, get_user_sampler
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from pfl.privacy import CentrallyAppliedPrivacyMechanism, GaussianMechanism
from torch import nn
from workloads import (
    BLOCKS,
    CLIP_NORM,
    HEADS,
    INNER_WIDTH,
    LEARNING_RATE,
    NOISE_MULTIPLIER,
    WIDTH,
    WORKLOADS,
    Workload,
)

ROUNDS = 4  # the first is warm-up


class Network(nn.Sequential):
    def loss(self, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(self(inputs), labels)

    def metrics(self, inputs: torch.Tensor, labels: torch.Tensor) -> dict:
        return {}


class Stopwatch(TrainingProcessCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def after_central_iteration(self, *state: object, central_iteration: int) -> tuple:
        self.ends.append(time.perf_counter())
        return False, Metrics()


class Recurrent(nn.GRU):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return super().forward(inputs)[1][0]


class Mean(nn.Module):
    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return inputs.mean(1)


class Positions(nn.Module):
    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.zeros(tokens, WIDTH))

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return inputs + self.table


def network(name: str) -> Network:
    workload = WORKLOADS[name]
    if name == "CNN":
        first = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2)
        second = nn.Conv2d(8, 16, 3), nn.ReLU(), nn.MaxPool2d(2)
        head = nn.Flatten(), nn.Linear(400, 32), nn.ReLU(), nn.Linear(32, 10)
        # This layout makes PyTorch's CPU convolutions and pooling faster.
        return Network(*first, *second, *head).to(memory_format=torch.channels_last)
    if name == "transformer":
        shape = WIDTH, HEADS, INNER_WIDTH, 0.0
        blocks = (nn.TransformerEncoderLayer(*shape, batch_first=True) for _ in range(BLOCKS))
        tokens = nn.Embedding(workload.vocabulary, WIDTH), Positions(workload.tokens)
        return Network(*tokens, *blocks, Mean(), nn.Linear(WIDTH, 10))
    if name == "GRU":
        body = Recurrent(16, 64, batch_first=True)
        return Network(nn.Embedding(workload.vocabulary, 16), body, nn.Linear(64, 10))
    if name == "embedding":
        head = nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 10)
        return Network(nn.Embedding(workload.vocabulary, 16), Mean(), *head)
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, units in zip((784, *workload.hidden), workload.hidden, strict=False):
        layers += [nn.Linear(inputs, units), nn.ReLU()]
    return Network(*layers, nn.Linear(workload.hidden[-1], 10))


def seconds_a_round(name: str) -> float:
    inputs, labels = map(torch.from_numpy, WORKLOADS[name].data())
    inputs = inputs.long() if WORKLOADS[name].tokens else inputs.permute(0, 3, 1, 2)
    return timed(network(name), inputs, labels.long(), WORKLOADS[name])


def timed(module: Network, inputs: torch.Tensor, labels: torch.Tensor, workload: Workload) -> float:
    def client(index: int) -> Dataset:
        rows = slice(index * workload.examples, (index + 1) * workload.examples)
        return Dataset((inputs[rows], labels[rows]))

    clients = FederatedDataset(
        client, get_user_sampler("random", list(range(len(labels) // workload.examples)))
    )
    noise = CentrallyAppliedPrivacyMechanism(GaussianMechanism(CLIP_NORM, NOISE_MULTIPLIER))
    weights, stopwatch = [each for each in module.parameters() if each.requires_grad], Stopwatch()
    FederatedAveraging().run(
        NNAlgorithmParams(ROUNDS, 10**9, train_cohort_size=workload.cohort, val_cohort_size=0),
        SimulatedBackend(clients, clients, postprocessors=[noise]),
        PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(weights, 1.0)),
        NNTrainHyperParams(
            local_num_epochs=workload.epochs,
            local_learning_rate=LEARNING_RATE,
            local_batch_size=workload.batch_size,
        ),
        NNEvalHyperParams(None),
        callbacks=[stopwatch],
        send_metrics_to_platform=False,
    )
    return float(np.median(np.diff(stopwatch.ends)))


if __name__ == "__main__":
    torch.set_num_threads(int(sys.argv[1]))
    print(json.dumps({name: seconds_a_round(name) for name in sys.argv[2:]}))
