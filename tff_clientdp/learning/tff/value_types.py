"""Any nested structure of float tensors as the one vector that the mechanism works on."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf
import tensorflow_federated as tff

from tff_clientdp.learning.vectors import flatten, unflatten


class Layout:
    """Where each tensor of a TFF type lies in the vector."""

    def __init__(self, value_type: tff.Type) -> None:
        self._type = value_type
        self._specs = list(_leaves(value_type, "value"))
        if not self._specs:
            raise TypeError("ClientDPFactory needs at least one tensor to aggregate.")
        # Half precision would round a clipped update past its bound, so it is summed in float32.
        has_float64 = any(spec.dtype == tf.float64 for spec in self._specs)
        self.dtype = tf.float64 if has_float64 else tf.float32
        self.shapes = [tuple(spec.shape) for spec in self._specs]
        self.size = sum(spec.shape.num_elements() for spec in self._specs)

    def to_layers(self, value: Any) -> list[tf.Tensor]:
        """Returns each tensor as a float64 vector."""
        if isinstance(self._type, tff.StructType):
            value = tff.structure.from_container(value, recursive=True)
        return [flatten([layer], tf.float64) for layer in tff.structure.flatten(value)]

    def from_vector(self, vector: tf.Tensor) -> Any:
        parts = unflatten(vector, self.shapes)
        tensors = [tf.cast(part, spec.dtype) for part, spec in zip(parts, self._specs, strict=True)]
        packed = tff.structure.pack_sequence_as(self._type, tensors)
        return tff.types.type_to_py_container(packed, self._type)


def _leaves(value_type: tff.Type, path: str) -> Iterator[tf.TensorSpec]:
    if isinstance(value_type, tff.StructType):
        for index, (name, member) in enumerate(tff.structure.iter_elements(value_type)):
            yield from _leaves(member, f"{path}[{index if name is None else repr(name)}]")
    elif not (
        isinstance(value_type, tff.TensorType)
        and tf.as_dtype(value_type.dtype).is_floating
        and tff.types.is_shape_fully_defined(value_type.shape)
    ):
        raise TypeError(
            f"ClientDPFactory aggregates float tensors of known shape, but {path} is {value_type}. "
            "Cast it to float32 with a fixed shape, or leave it out."
        )
    else:
        yield tf.TensorSpec(value_type.shape, value_type.dtype)
