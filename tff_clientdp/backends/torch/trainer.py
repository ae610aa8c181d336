"""Trains a cohort in PyTorch, and adds up its updates as the mechanism scales them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf
import torch
import tree
from torch import nn

from tff_clientdp.backends.keras.normalisation import units_of
from tff_clientdp.backends.keras.task import as_tensors, spec_of
from tff_clientdp.backends.protocol import Algorithm, Totals, Work
from tff_clientdp.backends.torch import task as modules
from tff_clientdp.backends.torch.task import TorchTask
from tff_clientdp.errors import ClientFailure, is_out_of_memory
from tff_clientdp.privacy.clipping import Released
from tff_clientdp.privacy.mechanisms.gaussian import RoundSums
from tff_clientdp.runtime import Cores, graph, torch_threads
from tff_clientdp.tables.table import not_private, warn

# A smaller module's operations are over before a second thread has woken.
_WEIGHTS_FOR_THREADS = 200_000
# Yields how far the weights fell, as one float32 vector for each client that has rows.
Updater = Callable[[Work], Iterator[np.ndarray]]


class TorchTrainer:
    """Each update is formed, so its norms are exact."""

    def __init__(
        self, task: TorchTask, algorithm: Algorithm, diagnostics: bool, updates: Updater
    ) -> None:
        self._mechanism, self._updates, self._diagnostics = (
            algorithm.mechanism,
            updates,
            diagnostics,
        )
        self._sizes = np.array([math.prod(shape) for shape in task.shapes])
        mechanism = algorithm.mechanism
        released = [tf.TensorSpec(v.shape, v.dtype) for v in mechanism.initial_state.released]
        norms = tf.TensorSpec([mechanism.layers], tf.float64)
        self._weigh = graph(lambda *given: mechanism.weigh(*given), Released(*released), norms)

    def norms(self, work: Work) -> tuple[np.ndarray, None]:
        layers = slice(self._mechanism.rule_layers)
        return np.array([np.linalg.norm(norms[layers]) for _, norms in self._each(work)]), None

    def totals(self, work: Work, released: Released, kept: Any = None) -> Totals:
        mechanism, released = self._mechanism, Released(*map(tf.constant, released))
        sums = np.zeros([1 + self._diagnostics, self._sizes.sum()])
        if mechanism.modulus:
            sums = np.zeros([1, mechanism.draw_size], np.int64)
        statistics, whole = np.zeros(mechanism.statistics), []
        for update, norms in self._each(work):
            scales, own = self._weigh(released, tf.constant(norms))
            statistics += own.numpy()
            whole.append(np.linalg.norm(norms))
            if not 0 < whole[-1] < np.inf:
                continue
            scaled = update * scales.numpy().repeat(self._sizes)
            if mechanism.modulus:
                message = RoundSums(tf.constant(scaled, tf.float32), own)
                scaled = mechanism.message(released, message).updates.numpy()
            sums += [scaled, update] if self._diagnostics else scaled
        return Totals(sums, statistics, np.array(whole))

    def _each(self, work: Work) -> Iterator[tuple[Any, np.ndarray]]:
        starts = self._sizes.cumsum() - self._sizes
        for update in self._updates(work):
            yield update, np.sqrt(np.add.reduceat(np.square(update, dtype=float), starts))
        yield from itertools.repeat((None, np.zeros(len(starts))), np.sum(work.cohort.sizes == 0))


class OneAtATime:
    """Each client trains a fresh copy of the module, with random numbers from its own key."""

    def __init__(self, task: TorchTask, algorithm: Algorithm, cores: Cores) -> None:
        self._task, self._algorithm = task, algorithm
        self._module, self._has_warned = task.new_module(), False
        is_large = sum(each.numel() for each in self._module.parameters()) > _WEIGHTS_FOR_THREADS
        self._threads = cores.count if is_large else 1
        outputs = modules.predicted(modules.fresh_copy(self._module).eval(), task.trial[:1])
        given = [spec_of(each) for each in (task.labels, task.weights) if each is not None]
        self._gradients = graph(self._of_loss, tree.map_structure(spec_of, outputs), *given)

    def updates(self, work: Work) -> Iterator[np.ndarray]:
        modules.assign(self._module, work.weights)
        for rows, key in zip(work.cohort.rows_by_client(), work.cohort.keys, strict=True):
            if not len(rows):
                continue
            try:
                with modules.own_randomness(int(key[1])), torch_threads(self._threads):
                    update = self._update(work, rows)
            except Exception as error:  # The user's module can raise anything.
                update = self._forgiven(error)
            yield update

    def _update(self, work: Work, rows: np.ndarray) -> np.ndarray:
        module, algorithm = modules.fresh_copy(self._module), self._algorithm
        weights, firsts = modules.trainable(module), modules.trainable(self._module)
        optimizer, pull = (
            _optimizer(algorithm, weights, work.learning_rate),
            algorithm.client_optimizer.proximal_weight,
        )
        batches = np.split(rows, range(algorithm.batch_size, len(rows), algorithm.batch_size))
        for batch in (batches * algorithm.local_epochs)[: algorithm.max_steps]:
            optimizer.zero_grad()
            self._backward(module, batch)
            for weight, first in zip(weights, firsts, strict=True) if pull else ():
                away = pull * (weight - first).detach()
                weight.grad = away if weight.grad is None else away + weight.grad
            optimizer.step()
        update = work.weights - modules.flat([*weights, *modules.moving(module)])
        if tracked := algorithm.mechanism.tracked:
            update[-tracked:] /= -units_of(work.weights[-tracked:]).numpy()
        return update

    def _backward(self, module: nn.Module, rows: np.ndarray) -> None:
        """The loss is the one that a Keras model would get, and PyTorch does the rest."""
        task = self._task
        outputs = modules.apply(module, task.features[rows])
        values = tree.map_structure(
            lambda each: tf.constant(each.detach().float().numpy()), outputs
        )
        given = [as_tensors(each[rows]) for each in (task.labels, task.weights) if each is not None]
        gradients = [torch.tensor(each.numpy()) for each in self._gradients(values, *given)]
        torch.autograd.backward(tree.flatten(outputs), gradients)

    def _of_loss(self, outputs: Any, labels: Any, weights: Any = None) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(outputs)
            loss = self._task.objective.batch_loss(labels, outputs, weights, self._task.sums_losses)
        return list(map(tf.convert_to_tensor, tape.gradient(loss, tf.nest.flatten(outputs))))

    def _forgiven(self, error: Exception) -> np.ndarray:
        if is_out_of_memory(error):
            raise MemoryError from error
        if not self._task.forgives:
            raise ClientFailure(repr(error)) from error
        if not self._has_warned:
            self._has_warned = True
            with not_private():
                warn(f"The model fails on some clients, who therefore count as empty: {error!r}")
        return np.zeros(self._task.size, np.float32)


def _optimizer(algorithm: Algorithm, weights: list[Any], rate: float) -> torch.optim.Optimizer:
    """They are PyTorch's own, with its constants."""
    name, momentum = algorithm.client_optimizer.name, algorithm.client_optimizer.momentum
    if name == "adam":
        return torch.optim.Adam(weights, rate, betas=(momentum, 0.999))
    if name == "rmsprop":
        return torch.optim.RMSprop(weights, rate, momentum=momentum)
    if name == "adagrad":
        return torch.optim.Adagrad(weights, rate)
    return torch.optim.SGD(weights, rate, momentum, nesterov=name == "nesterov" and momentum > 0)
