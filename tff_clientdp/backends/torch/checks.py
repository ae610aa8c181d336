"""Refuses a module that would train otherwise than it is written, or let clients meet."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import tree
from torch import nn

from tff_clientdp.backends.protocol import check_weight_count
from tff_clientdp.backends.torch import task as modules
from tff_clientdp.data.arrays import shape_of
from tff_clientdp.errors import InputError
from tff_clientdp.runtime import digest


def ready(function: Callable[[], nn.Module], trial: np.ndarray) -> nn.Module:
    """Returns a build whose lazy layers have their shapes. Layers that it froze stay so."""
    module = function()
    modes = {layer: layer.training for layer in module.modules()}
    try:
        modules.predicted(module.eval(), trial)
    except RuntimeError as error:
        if "indices" not in str(error):
            raise
        # An embedding has asked for whole numbers.
        module.takes_integers = True
        modules.predicted(module, trial)
    for layer, is_training in modes.items():
        layer.training = is_training
    return module if module.training else module.train()


def checked(build: Callable[[], nn.Module], trial: np.ndarray) -> nn.Module:
    """Returns a build, once a copy of it has taken a step on examples that are nobody's."""
    try:
        module, twin = build(), build()
        stepped, called = _stepped(module, trial)
    except InputError:
        raise
    except Exception as error:
        # A sweep keeps our messages, and this one's text may quote the test data.
        warnings.warn(f"The model failed with: {error}", stacklevel=2)
        raise InputError(
            f"The module must take examples of shape {shape_of(trial)} on the CPU, return tensors "
            f"with a gradient, and allow copy.deepcopy. It raised {type(error).__name__}, whose "
            "text was shown as a warning."
        ) from error
    weights = modules.trainable(module)
    if any(each.dtype != torch.float32 for each in weights):
        raise InputError("The module's trainable weights must be float32.")
    check_weight_count(sum(each.numel() for each in weights))
    is_reached = called & {*module.modules()} or any(each.grad is not None for each in weights)
    if is_reached or _closes_over_itself(module):
        raise InputError(
            "A lambda or an inner function in the module refers to its layers, so a copy would "
            "share them, and clients could change each other's updates. Make it a method."
        )
    before, after = modules.frozen(module), modules.frozen(stepped)
    for name in (each for each in before if not each.endswith("num_batches_tracked")):
        if digest([before[name].numpy()]) != digest([after[name].detach().numpy()]):
            raise InputError(
                f"Training changes {name}, which isn't trainable, so what it learns would be "
                "lost. Make it a parameter, or set it from public data."
            )
    _check_alike(module, twin, trial)
    return module


def _stepped(module: nn.Module, trial: np.ndarray) -> tuple[nn.Module, set[nn.Module]]:
    """Returns a copy after a forward and a backward pass, and all the layers that those called."""
    if not modules.trainable(module):
        raise InputError("The model has no trainable weights.")
    copy, called = modules.fresh_copy(module), set()
    with nn.modules.module.register_module_forward_pre_hook(lambda layer, _: called.add(layer)):
        outputs = tree.flatten(modules.apply(copy, trial))
    torch.autograd.backward([each.sum() for each in outputs])
    return copy, called


def _closes_over_itself(module: nn.Module) -> bool:
    """`deepcopy` copies no function, so one in an attribute or a hook keeps what it refers to."""
    own = set(map(id, (*module.modules(), *module.parameters(), *module.buffers())))
    held = (value for layer in module.modules() for value in vars(layer).values())
    parts: Any = (
        each
        for v in held
        for each in (
            v.values() if isinstance(v, dict) else v if isinstance(v, list | tuple) else [v]
        )
    )
    for function in filter(inspect.isfunction, parts):
        reached = [
            *inspect.getclosurevars(function).nonlocals.values(),
            *(function.__defaults__ or ()),
        ]
        if own.intersection(map(id, reached)):
            return True
    return False


def _check_alike(module: nn.Module, twin: nn.Module, trial: np.ndarray) -> None:
    """Two builds with the same parameters and buffers must compute the same."""
    found = []
    for each in (modules.fresh_copy(module), twin):
        for ours, theirs in zip(*(modules.held(x).values() for x in (module, each)), strict=True):
            theirs.detach().copy_(ours)
        for weight in modules.trainable(each):
            # Zeros among the first weights would hide what comes before them.
            weight.detach().add_(0.01)
        with modules.own_randomness(0):
            found.append(tree.flatten(modules.predicted(each.eval(), trial[:1])))
    if not all(np.allclose(a, b, rtol=1e-4, equal_nan=True) for a, b in zip(*found, strict=True)):
        raise InputError(
            "The module holds a random value that is no parameter or buffer, so each build would "
            "have another. Keep it with register_buffer."
        )
