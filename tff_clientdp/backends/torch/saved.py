"""A trained PyTorch module as it predicts, and its weights as safetensors, which hold no code."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import nn

from tff_clientdp.backends.protocol import MARK, MODULE_FILE, ModelFunction, Network
from tff_clientdp.backends.torch.task import predicted
from tff_clientdp.errors import InputError
from tff_clientdp.jsonable import as_json
from tff_clientdp.runtime import Shape
from tff_clientdp.tables.sparse_rows import Features


def as_bytes(tensors: dict[str, torch.Tensor]) -> bytes:
    # Tied weights must each have memory of their own.
    apart = {name: each.detach().contiguous().clone() for name, each in tensors.items()}
    return safetensors.torch.save(apart, {"producer": MARK})


def load_into(tensors: dict[str, torch.Tensor], content: bytes) -> None:
    try:
        stored = safetensors.torch.load(content)
    except safetensors.SafetensorError as error:
        raise InputError(
            f"The saved weights are damaged, or not a PyTorch model's: {error}"
        ) from None
    for name in sorted(tensors.keys() | stored.keys()):
        if isinstance(tensors.get(name), nn.parameter.UninitializedTensorMixin) and name in stored:
            tensors[name].materialize(stored[name].shape)
        if name not in tensors or name not in stored or tensors[name].shape != stored[name].shape:
            raise InputError(f"The saved weights don't fit this model: they differ in {name}.")
        tensors[name].detach().copy_(stored[name])


@dataclass(frozen=True, eq=False)
class SavedModule:
    """It follows `Saved`. `shape` and `width` are the arguments of the model's function."""

    native: nn.Module
    shape: Any
    width: Any

    @classmethod
    def read(cls, function: ModelFunction, description: Any, content: bytes) -> SavedModule:
        shape, width = _with_tuples(description["input_shape"]), description["outputs"]
        if not isinstance(module := Network(function).builder(shape, width)(), nn.Module):
            raise InputError("These weights are a torch.nn.Module's, and the function gives none.")
        module.takes_integers = description["integers"]
        (saved := cls(module.eval(), shape, width)).load(content)
        return saved

    @property
    def description(self) -> dict[str, Any]:
        integers = getattr(self.native, "takes_integers", False)
        return as_json({"input_shape": self.shape, "outputs": self.width, "integers": integers})

    @property
    def input_shape(self) -> Shape | None:
        return tuple(self.shape) if all(isinstance(each, int) for each in self.shape) else None

    def outputs(self, examples: Features, is_table: bool = False) -> Any:
        return predicted(self.native, examples)

    def reader(self, length: int) -> Callable[[list[int]], np.ndarray]:
        def read(tokens: list[int]) -> np.ndarray:
            recent = tokens[-length:]
            window = np.pad(np.array(recent, np.float32), (0, length - len(recent)))
            return self.outputs(window[None])[0, len(recent) - 1]

        return read

    def files(self) -> dict[str, bytes]:
        return {MODULE_FILE: as_bytes(self._tensors)}

    def load(self, content: bytes) -> None:
        load_into(self._tensors, content)

    @property
    def _tensors(self) -> dict[str, torch.Tensor]:
        """A state dict leaves out the buffers that aren't persistent, though they may be random."""
        return dict(self.native.named_buffers()) | self.native.state_dict(keep_vars=True)


def _with_tuples(shape: Any) -> Any:
    if isinstance(shape, dict):
        return {name: _with_tuples(each) for name, each in shape.items()}
    return tuple(map(_with_tuples, shape)) if isinstance(shape, list) else shape
