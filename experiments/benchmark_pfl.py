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
from workloads import CLIP_NORM, LEARNING_RATE, NOISE_MULTIPLIER, WORKLOADS, Workload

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


def network(hidden: tuple[int, ...]) -> Network:
    if not hidden:
        first = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2)
        second = nn.Conv2d(8, 16, 3), nn.ReLU(), nn.MaxPool2d(2)
        head = nn.Flatten(), nn.Linear(400, 32), nn.ReLU(), nn.Linear(32, 10)
        # This layout makes PyTorch's CPU convolutions and pooling faster.
        return Network(*first, *second, *head).to(memory_format=torch.channels_last)
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs, units in zip((784, *hidden), hidden, strict=False):
        layers += [nn.Linear(inputs, units), nn.ReLU()]
    return Network(*layers, nn.Linear(hidden[-1], 10))


def seconds_a_round(workload: Workload) -> float:
    images, labels = map(torch.from_numpy, workload.data())
    inputs, labels = images.permute(0, 3, 1, 2), labels.long()

    def client(index: int) -> Dataset:
        rows = slice(index * workload.examples, (index + 1) * workload.examples)
        return Dataset((inputs[rows], labels[rows]))

    clients = FederatedDataset(client, get_user_sampler("random", list(range(workload.clients))))
    noise = CentrallyAppliedPrivacyMechanism(GaussianMechanism(CLIP_NORM, NOISE_MULTIPLIER))
    module, stopwatch = network(workload.hidden), Stopwatch()
    FederatedAveraging().run(
        NNAlgorithmParams(ROUNDS, 10**9, train_cohort_size=workload.cohort, val_cohort_size=0),
        SimulatedBackend(clients, clients, postprocessors=[noise]),
        PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), 1.0)),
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
    print(json.dumps({name: seconds_a_round(WORKLOADS[name]) for name in sys.argv[2:]}))
