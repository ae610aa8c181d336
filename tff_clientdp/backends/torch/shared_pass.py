"""Several clients' windows of text in one pass of a language model, each with its own gradient.

A pass always has the same shape, and each row has its own copy of the adapter. So no row's
arithmetic depends on another's, in an architecture that never mixes rows.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from tff_clientdp.backends.protocol import Work
from tff_clientdp.backends.torch import task as modules
from tff_clientdp.backends.torch.task import TorchTask
from tff_clientdp.runtime import Cores, torch_threads

ROWS = 8
# Their layers work on each row alone, and their logits are a plain product of the last states.
ARCHITECTURES = ("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3")
# The logits of this many tokens of the vocabulary stay in the processor's cache.
_TOKENS_AT_ONCE = 2048
# A smaller power would leave float32's normal range, where products are slow.
_LEAST_EXPONENT = -60


def never_mixes_rows(module: Any) -> bool:
    base = module.model.get_base_model()
    return base.config.model_type in ARCHITECTURES and base.get_output_embeddings().bias is None


class SharedPass:
    """It takes over `module`, an `AdaptedModel`, and runs one pass on each core."""

    def __init__(self, module: Any, cores: Cores) -> None:
        base = module.model.get_base_model()
        self._module, self._cores, self._local = module, cores, threading.local()
        self._body, self._head = base.base_model, base.get_output_embeddings().weight
        self._weights = modules.trainable(module)
        for layer in module.modules():
            if isinstance(layer, nn.Linear) and layer.weight.requires_grad:
                layer.forward = functools.partial(self._by_row, layer.weight)

    def updates(self, task: TorchTask, work: Work) -> Iterator[np.ndarray]:
        """Yields each client's one step."""
        modules.assign(self._module, work.weights)
        tokens, labels = task.features[work.cohort.rows], task.labels[work.cohort.rows]
        gradients = self._row_by_row(self._gradients, tokens, labels)
        for own in np.split(labels, work.cohort.sizes.cumsum())[:-1]:
            if len(own):
                total = functools.reduce(np.add, itertools.islice(gradients, len(own)))
                count = 1 if task.sums_losses else max(np.count_nonzero(own >= 0), 1)
                yield total * np.float32(work.learning_rate / count)
        gradients.close()

    def metric_sums(self, tokens: np.ndarray, labels: np.ndarray) -> dict[str, np.ndarray]:
        found = np.reshape(list(self._row_by_row(self._scores, tokens, labels)), (-1, 3))
        return dict(zip(("/accuracy", "/log_loss", "/count"), found.T, strict=True))

    def _row_by_row(self, function: Callable[..., np.ndarray], *arrays: np.ndarray) -> Any:
        def one_pass(start: int) -> np.ndarray:
            some = [each[start : start + ROWS] for each in arrays]
            padding = [(0, ROWS - len(some[0])), (0, 0)]
            return function(*(torch.tensor(np.pad(each, padding)).long() for each in some))[
                : len(some[0])
            ]

        with torch_threads(1):
            for rows in self._cores.map(one_pass, range(0, len(arrays[0]), ROWS)):
                yield from rows

    def _by_row(self, weight: torch.Tensor, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.reshape(ROWS, -1, inputs.shape[-1])
        return torch.bmm(rows, self._local.copies[id(weight)].mT).view(*inputs.shape[:-1], -1)

    def _states(self, tokens: torch.Tensor) -> torch.Tensor:
        self._local.copies = {
            id(each): each.detach().expand(ROWS, -1, -1).requires_grad_() for each in self._weights
        }
        return self._body(input_ids=tokens, use_cache=False).last_hidden_state.flatten(0, 1)

    def _gradients(self, tokens: torch.Tensor, labels: torch.Tensor) -> np.ndarray:
        """A token's loss slopes along its softmax's mean output weight, less its label's."""
        states, labels = self._states(tokens), labels.flatten()
        with torch.no_grad():
            *_, mean = self._softmax(states.detach(), averages=True)
            slopes = torch.where(labels[:, None] >= 0, mean - self._head[labels], 0)
        found = torch.autograd.grad(states, list(self._local.copies.values()), slopes)
        return torch.cat([each.reshape(ROWS, -1) for each in found], 1).numpy()

    @torch.no_grad()
    def _scores(self, tokens: torch.Tensor, labels: torch.Tensor) -> np.ndarray:
        states, labels = self._states(tokens), labels.flatten()
        top, mass, _ = self._softmax(states, averages=False)
        own = (states.double() * self._head[labels]).sum(1)
        # The label's logit is summed in another order than the largest.
        is_right = own >= top - 1e-5 * top.abs().clamp(min=1)
        found = torch.stack([is_right, top + mass.log() - own, torch.ones_like(own)], 1)
        return torch.where(labels[:, None] >= 0, found, 0).view(ROWS, -1, 3).sum(1).numpy()

    def _softmax(self, states: torch.Tensor, averages: bool) -> tuple[torch.Tensor, ...]:
        """Returns the largest logit, the sum of e^(logit − that), and the mean output weight.

        It goes through the vocabulary once, and never holds all the logits.
        """
        top, mass = torch.full([len(states), 1], -torch.inf), torch.zeros(len(states), 1)
        total = torch.zeros_like(states)
        for weights in self._head.split(_TOKENS_AT_ONCE):
            logits = states @ weights.T
            before, top = top, torch.maximum(top, logits.amax(1, keepdim=True))
            powers, shrink = (
                logits.sub_(top).clamp_(min=_LEAST_EXPONENT).exp_(),
                (before - top).exp(),
            )
            mass = mass * shrink + powers.sum(1, keepdim=True)
            if averages:
                total.mul_(shrink).addmm_(powers, weights)
        return top[:, 0], mass[:, 0], total / mass
