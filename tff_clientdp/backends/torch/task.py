"""A PyTorch module joined to its examples, and ways to run it so that clients stay apart."""

from __future__ import annotations

import contextlib
import copy
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import tree
from torch import nn

from tff_clientdp.backends.keras.objective import Objective
from tff_clientdp.backends.protocol import Algorithm, Trainer, Workload
from tff_clientdp.data.arrays import unpacked
from tff_clientdp.runtime import Cores
from tff_clientdp.tables.sparse_rows import Features

_NORMALISING = nn.modules.batchnorm._NormBase


def is_pretrained(tensor: torch.Tensor) -> bool:
    """A pretrained model's own weights are known by their hash, and so never copied or stored."""
    return getattr(tensor, "is_pretrained", False)


def trainable(module: nn.Module) -> list[nn.Parameter]:
    return [each for each in module.parameters() if each.requires_grad]


def normalising(module: nn.Module) -> list[Any]:
    """Returns the layers whose moving statistics a training step moves."""
    layers = (each for each in module.modules() if isinstance(each, _NORMALISING))
    return [each for each in layers if each.track_running_stats and each.training]


def moving(module: nn.Module) -> list[torch.Tensor]:
    layers = normalising(module)
    return [each.running_mean for each in layers] + [each.running_var for each in layers]


def held(module: nn.Module) -> dict[str, torch.Tensor]:
    """Returns its parameters and buffers by name, but for the pretrained ones."""
    named = [*module.named_parameters(), *module.named_buffers()]
    return {name: each for name, each in named if not is_pretrained(each)}


def frozen(module: nn.Module) -> dict[str, torch.Tensor]:
    """Returns all else that the module holds, by name."""
    others = set(map(id, moving(module)))
    return {n: t for n, t in held(module).items() if not (t.requires_grad or id(t) in others)}


def flat(tensors: list[Any]) -> np.ndarray:
    return torch.cat([each.detach().reshape(-1) for each in tensors]).numpy()


def assign(module: nn.Module, weights: np.ndarray) -> None:
    """The moving statistics follow the trainable weights."""
    tensors = [*trainable(module), *moving(module)]
    parts = torch.tensor(weights).split([each.numel() for each in tensors])
    for tensor, values in zip(tensors, parts, strict=True):
        tensor.detach().copy_(values.view_as(tensor))


def fresh_copy(module: nn.Module) -> nn.Module:
    """Whatever a client leaves in the copy, in a buffer or in an attribute, goes with it."""
    return copy.deepcopy(module, {id(x): x for x in module.parameters() if is_pretrained(x)})


@contextlib.contextmanager
def own_randomness(seed: int) -> Iterator[None]:
    """Seeds the generators that a module may draw from, and then puts them back."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def apply(module: nn.Module, examples: Features) -> Any:
    kind = torch.int64 if getattr(module, "takes_integers", False) else None
    given = unpacked(examples[:])
    if isinstance(given, np.ndarray):
        return module(torch.tensor(given).to(kind))
    given = tree.map_structure(torch.tensor, given)
    return module(*given) if isinstance(given, tuple) else module(given)


def predicted(module: nn.Module, examples: Features) -> Any:
    """Returns the outputs as arrays. The module must be in evaluation mode."""
    size = min(256, max(2**20 // math.prod(examples.shape[1:]), 1))
    with torch.no_grad():
        found = [apply(module, examples[n : n + size]) for n in range(0, len(examples), size)]
    return tree.map_structure(lambda *parts: torch.cat(parts).float().numpy(), *found)


def _train_on_several(layer: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
    """PyTorch refuses to normalise one value. A batch of one takes the moving statistics."""
    layer.training = inputs[0].numel() > inputs[0].shape[1]


def _train_again(layer: nn.Module, *_: object) -> None:
    layer.training = True


@dataclass(frozen=True, eq=False)
class TorchTask(Workload):
    """`build` returns the module in the mode that it trains in.

    Attributes:
        trial: Some unprotected examples. A module may keep what it first sees, so it sees these.
        forgives: Whether a client on whom the module fails counts as empty.
        pace: For moving statistics, the cohort's size and the most momentum that they keep.
    """

    build: Callable[[], nn.Module]
    objective: Objective
    trial: np.ndarray
    sums_losses: bool
    forgives: bool
    pace: tuple[float, float]

    def trainer(self, algorithm: Algorithm, cores: Cores, diagnostics: bool) -> Trainer:
        from tff_clientdp.backends.torch.trainer import OneAtATime, TorchTrainer

        return TorchTrainer(
            self, algorithm, diagnostics, OneAtATime(self, algorithm, cores).updates
        )

    def new_module(self) -> nn.Module:
        self.restore_frozen(module := self.build())
        for layer in normalising(module):
            # The server averages the cohort's steps, so each stands for that many of PyTorch's.
            kept = 1 - (0.1 if layer.momentum is None else layer.momentum)
            layer.momentum = 1 - min(kept ** self.pace[0], self.pace[1])
            if isinstance(layer, nn.modules.batchnorm._BatchNorm):
                layer.register_forward_pre_hook(_train_on_several)
                layer.register_forward_hook(_train_again)
        return module

    def restore_frozen(self, module: nn.Module) -> None:
        for tensor, values in zip(frozen(module).values(), self.frozen, strict=True):
            tensor.detach().copy_(torch.tensor(values))
