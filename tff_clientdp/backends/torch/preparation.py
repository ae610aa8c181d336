"""Joins a user's PyTorch module to a run's data, and keeps the server's copy."""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf
import torch
import tree
from torch import nn

from tff_clientdp.backends.keras.objective import objective_for
from tff_clientdp.backends.keras.preparation import example_weights, probe_weights
from tff_clientdp.backends.keras.scoring import Guesses, tallied
from tff_clientdp.backends.keras.task import as_tensors
from tff_clientdp.backends.protocol import Network, Saved
from tff_clientdp.backends.torch import task as modules
from tff_clientdp.backends.torch.checks import checked, ready
from tff_clientdp.backends.torch.saved import SavedModule
from tff_clientdp.backends.torch.task import TorchTask
from tff_clientdp.data.arrays import shape_of
from tff_clientdp.data.baseline import ByClient
from tff_clientdp.data.population import FederatedData
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.runtime import Cores, require_torch, torch_threads

_TRIAL_EXAMPLES = 4
# How many examples of public test data, or of one client, are scored at once.
_SCORED_AT_ONCE = 16


class PreparedModule:
    """It follows `Prepared`."""

    is_pretrained, is_stateless = False, True

    def __init__(
        self, data: FederatedData, network: Network, cores: Cores, settings: Any, plan: Plan
    ) -> None:
        require_torch("Saving a PyTorch model")
        self.data, self.test_features, self._cores = data, data.test_features, cores
        trial = data.test_features[:_TRIAL_EXAMPLES]
        build = functools.partial(
            ready, network.builder(shape_of(data.features), data.outputs), trial
        )
        # A run's seed has been given to Python's generator.
        with (
            modules.own_randomness(random.getrandbits(62))
            if settings.seed is not None
            else contextlib.nullcontext()
        ):
            self._module = module = checked(build, trial)
        if data.parent:
            self._as_saved(module).load(data.parent.archive)
        weights, statistics = modules.trainable(module), modules.moving(module)
        self.first_weights = modules.flat([*weights, *statistics])
        self.tracked = sum(each.numel() for each in statistics)
        self.task: Any = TorchTask(
            features=data.features,
            labels=data.labels,
            weights=example_weights(data, settings.class_weight),
            partition=data.partition,
            shapes=(
                *(tuple(each.shape) for each in weights),
                *[(self.tracked,)] * bool(statistics),
            ),
            frozen=tuple(each.numpy().copy() for each in modules.frozen(module).values()),
            build=build,
            objective=self._objective(trial),
            trial=trial,
            sums_losses=settings.client_loss == "sum",
            forgives=data.forgives_failures,
            pace=(
                float(np.mean(plan.clients_per_round)),
                0.5 if plan.clipping.bounds_updates else 1.0,
            ),
        )

    @property
    def for_statistics(self) -> ByClient:
        return self.data.for_statistics

    @functools.cached_property
    def scoring(self) -> Any:
        return ModuleScoring(self.at, self.task, self.data)

    def at(self, weights: np.ndarray) -> nn.Module:
        """Returns a copy with these weights, in evaluation mode."""
        modules.assign(module := modules.fresh_copy(self._module), weights)
        return module.eval()

    def client_settings(self) -> dict[str, Any]:
        return {}

    def fingerprint(self) -> dict[str, Any]:
        leaves = (each for each in self._module.modules() if not list(each.children()))
        layers = [f"{type(each).__name__}({each.extra_repr()})" for each in leaves]
        values = probe_weights(self.task.size)
        values[self.task.size - self.tracked :] += 1
        with modules.own_randomness(0):
            outputs = tree.flatten(modules.predicted(self.at(values), self.task.trial[:1]))
        responses = np.nan_to_num(np.concatenate([each.ravel()[:64] for each in outputs]))
        shapes = f"weights of shapes {list(self.task.shapes)}"
        return {
            "layers": [*layers, shapes],
            "given weights": {},
            "responses": {"outputs": responses.tolist()},
        }

    def use_frozen(self, frozen: tuple[np.ndarray, ...]) -> None:
        if [value.shape for value in frozen] == [value.shape for value in self.task.frozen]:
            self.task = replace(self.task, frozen=frozen)
            self.task.restore_frozen(self._module)

    def constrained(self, weights: np.ndarray) -> np.ndarray:
        return weights

    def with_probe(self, basis: np.ndarray, blocks: int, output: int) -> Callable[[], nn.Module]:
        shape = self.task.features.shape[1:]
        return functools.partial(_Probed, self.task.build, shape, basis, blocks, output)

    def saved(self, weights: np.ndarray) -> Saved:
        return self._as_saved(self.at(weights))

    def _as_saved(self, module: nn.Module) -> Saved:
        return SavedModule(module, shape_of(self.data.features), self.data.outputs)

    def _objective(self, trial: np.ndarray) -> Any:
        """Only probabilities stay in [0, 1] under large weights of both signs."""
        found, size = [], len(self.first_weights) - self.tracked
        last = modules.trainable(self._module)[-1].numel()
        for scale, bias in ((30, 0), (-30, 0), (0, 30), (0, -30)):
            values = scale * probe_weights(size + 1)[1:]
            values[-last:] += bias
            found.append(
                modules.predicted(self.at(np.append(values, self.first_weights[size:])), trial)
            )
        probes = tree.map_structure(lambda *parts: np.concatenate(parts), *found)
        return objective_for(self.data, None, probes, None)


@dataclass(frozen=True, eq=False)
class ModuleScoring:
    """Returns values for each scored example. A protected client gets a fresh copy to itself."""

    at: Callable[[np.ndarray], nn.Module]
    task: TorchTask
    data: FederatedData

    @functools.cached_property
    def widths(self) -> dict[str, int]:
        outputs = tree.flatten(self._sample)
        return {
            n: each.shape[-1] for n, each in zip(self.task.objective.heads, outputs, strict=True)
        }

    def output_size(self, weights: np.ndarray) -> float:
        outputs = tree.flatten(modules.predicted(self.at(weights), self.task.trial[:1]))
        return sum(float(np.abs(each).mean(dtype=float)) for each in outputs)

    def outputs(self, weights: np.ndarray) -> np.ndarray:
        (head,) = self.task.objective.heads.values()
        assert head is not None
        return self._over_examples(weights, lambda found, *_: head.logits(*tree.flatten(found)))

    def metric_sums(self, weights: np.ndarray | None, guesses: Guesses | None) -> Any:
        constants = [
            tf.constant((guesses or {}).get(name, np.full(width, np.nan)), tf.float32)
            for name, width in self.widths.items()
        ]
        tally = functools.partial(tallied, self.task.objective, weights is None, constants)
        return self._over_examples(
            np.ones(self.task.size, np.float32) if weights is None else weights, tally
        )

    @functools.cached_property
    def _sample(self) -> Any:
        return modules.predicted(self.at(np.ones(self.task.size, np.float32)), self.task.trial[:1])

    def _over_examples(self, weights: np.ndarray, function: Callable[..., Any]) -> Any:
        """A protected client on whom the module fails gets NaN."""
        examples, apart, module = self.data.scored, self.data.protected, self.at(weights)
        given = self.data.weights if apart else self.data.test_weights
        factors = (np.ones(len(examples.features), np.float32) if given is None else given)[
            examples.rows
        ]

        def values(outputs: Any, labels: np.ndarray, factors: np.ndarray) -> Any:
            found = function(
                tree.map_structure(tf.constant, outputs), as_tensors(labels), tf.constant(factors)
            )
            return tf.nest.map_structure(np.asarray, found)

        blanks = (np.zeros((1, *each.shape[1:]), each.dtype) for each in (examples.labels, factors))
        found = tree.map_structure(
            lambda x: np.full((len(factors), *x.shape[1:]), np.nan, np.float32),
            values(self._sample, *blanks),
        )
        ends = examples.index.sizes.cumsum().tolist() if apart else [len(factors)]
        step = _SCORED_AT_ONCE * (1 if self.data.vocabulary else 64)
        for start, end in itertools.pairwise([0, *ends]):
            own = modules.fresh_copy(module)
            with (
                contextlib.suppress(*[Exception] * bool(apart)),
                modules.own_randomness(0),
                torch_threads(1 if apart else torch.get_num_threads()),
            ):
                for rows in (slice(n, min(n + step, end)) for n in range(start, end, step)):
                    outputs = modules.predicted(own, examples.features[examples.rows[rows]])
                    part = values(outputs, examples.labels[rows], factors[rows])
                    for whole, some in zip(tree.flatten(found), tree.flatten(part), strict=True):
                        whole[rows] = some
        return found


class _Probed(nn.Module):
    """Passes real examples' outputs on. A canary's are constant, but slope along its direction."""

    def __init__(
        self,
        build: Callable[[], nn.Module],
        shape: Any,
        basis: np.ndarray,
        blocks: int,
        output: int,
    ) -> None:
        super().__init__()
        self.model, self._shape, self._basis, self._favoured = build(), shape, basis, output
        self.probe = nn.ParameterList(torch.zeros(blocks, len(basis)) for _ in range(2))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        outputs = modules.apply(self.model, rows[:, :-1].reshape(-1, *self._shape).numpy())
        marks, width, (forwards, backwards) = rows[:, -1].long(), outputs.shape[-1], self.probe
        block, row = divmod(marks.clamp(0).numpy(), len(self._basis))
        reach = ((backwards - forwards)[block] * torch.tensor(self._basis[row])).sum(1)
        reach, marks = (each.view(-1, *[1] * (outputs.ndim - 1)) for each in (reach, marks))
        planted = 1 / width + (reach - reach.detach()) * (torch.arange(width) == self._favoured)
        return torch.where(marks < 0, outputs, planted)
