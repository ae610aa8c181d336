"""How TensorFlow is started, traced and spread over the cores.

`tf` here imports TensorFlow when it is first used, so that a module can hold both arithmetic that
planning needs at once and graphs that only training does.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

import joblib
import numpy as np
import threadpoolctl

from tff_clientdp.errors import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")


def import_tensorflow() -> Any:
    """Imports TensorFlow without its start-up notices, unless TF_CPP_MIN_LOG_LEVEL asks."""
    if "tensorflow" in sys.modules or os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") != "3":
        return importlib.import_module("tensorflow")
    # Newer builds print from C++ before they read that variable.
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        module = importlib.import_module("tensorflow")
        module.config.list_physical_devices()
        return module
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


class _OnFirstUse:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(import_tensorflow(), name)


if TYPE_CHECKING:
    import tensorflow as tf
else:
    tf = _OnFirstUse()


def require_tff() -> None:
    """Refuses, with the remedy, where TensorFlow Federated isn't installed."""
    if importlib.util.find_spec("tensorflow_federated") is None:
        raise InputError(
            "This needs TensorFlow Federated, which runs only on Python 3.11 and Linux x86-64. "
            "There, in a clone of tff_clientdp, run: pip install '.[tff-support]' && "
            "pip install --no-deps tensorflow-federated==0.87.0"
        )


def require_torch(subject: str) -> None:
    if not all(map(importlib.util.find_spec, ("torch", "transformers", "peft"))):
        raise InputError(
            f"{subject} needs the extra torch. In a clone of tff_clientdp, run: "
            "pip install '.[torch]'"
        )


def graph(
    function: Callable[..., Any], *specs: Any, users_code: bool = False
) -> Callable[..., Any]:
    """Traces `function` once, for good. Only users' code may need autograph, which is slow."""
    return tf.function(function, autograph=users_code).get_concrete_function(*specs)


def require_full_precision() -> None:
    """Keeps matrix products in float32, which the bounds on norms and clipped sums assume."""
    tf.config.experimental.enable_tensor_float_32_execution(False)
    rewrites = ("auto_mixed_precision", "auto_mixed_precision_onednn_bfloat16")
    if any(map(tf.config.optimizer.get_experimental_options().get, rewrites)):
        tf.config.optimizer.set_experimental_options(dict.fromkeys(rewrites, False))
    for prefix in ("ONEDNN_DEFAULT", "DNNL_DEFAULT", "TF_SET_ONEDNN"):
        if os.environ.get(name := f"{prefix}_FPMATH_MODE", "").upper() not in ("", "STRICT"):
            raise InputError(f"{name} lowers the precision of norms below what ε needs. Unset it.")


def _use_one_thread_per_operation() -> None:
    """Leaves the cores to `Cores`, since clients divide better than their small matrices do.

    TensorFlow takes this only before its first operation. A user's own setting stands.
    """
    if not tf.config.threading.get_intra_op_parallelism_threads():
        with contextlib.suppress(RuntimeError):
            tf.config.threading.set_intra_op_parallelism_threads(1)


class Cores(contextlib.AbstractContextManager):
    """One thread a core, each running a TensorFlow graph of its own."""

    def __init__(self, count: int | None = None) -> None:
        _use_one_thread_per_operation()
        self.count: int = count or joblib.cpu_count()
        self._pool = ThreadPoolExecutor(self.count)
        # NumPy's own threads would spin beside ours.
        self._limits = threadpoolctl.threadpool_limits(1, "blas")

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        return self._pool.submit(function, *arguments)

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Yields the results in order, holding only a few at a time."""
        pending: list[Future[Result]] = []
        for item in items:
            pending.append(self.submit(function, item))
            if len(pending) > 2 * self.count:
                yield pending.pop(0).result()
        while pending:
            yield pending.pop(0).result()

    def __exit__(self, *error: object) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._limits.restore_original_limits()


Shape = tuple[int, ...]


def flatten(tensors: Iterable[tf.Tensor], dtype: Any = "float32") -> tf.Tensor:
    return tf.concat([tf.reshape(tf.cast(tensor, dtype), [-1]) for tensor in tensors], axis=0)


def unflatten(vector: tf.Tensor, shapes: Sequence[Shape]) -> list[tf.Tensor]:
    parts = tf.split(vector, [math.prod(shape) for shape in shapes])
    return [tf.reshape(part, shape) for part, shape in zip(parts, shapes, strict=True)]


def digest(arrays: Iterable[np.ndarray]) -> str:
    total = hashlib.sha256()
    for array in arrays:
        total.update(np.ravel(array).data)
    return total.hexdigest()[:16]


def on_one_core(
    function: Callable[..., Any], *specs: Any, wants_onednn: bool = False
) -> Callable[..., Any]:
    """Traces `function`, and runs it in the caller's thread wherever that is safe and pays.

    The executor that does so has less to do for each operation, but lacks oneDNN's kernels.
    """
    is_usual = wants_onednn or tf.config.get_visible_devices("GPU")
    sequential = [] if is_usual else ["SINGLE_THREADED_EXECUTOR"]
    # Loops are traced differently for each executor.
    for executor in (*sequential, "DEFAULT"):
        with tf.experimental.function_executor_type(executor):
            traced: Any = graph(function, *specs)
        definition = traced.graph.as_graph_def()
        inner = (node for each in definition.library.function for node in each.node_def)
        if all(map(_suits_sequence, (*definition.node, *inner))):
            break

    captured = traced.captured_inputs

    def run(*values: Any) -> Any:
        # Python's checks of the arguments take as long as training several small clients.
        tensors = list(map(tf.convert_to_tensor, tf.nest.flatten(values)))
        with tf.experimental.function_executor_type(executor):
            return traced._call_flat(tensors, captured)

    return run


def _suits_sequence(node: Any) -> bool:
    """That executor deadlocks on most nested functions."""
    calls = any(value.func.name or value.list.func for value in node.attr.values())
    is_compiled = "_XlaMustCompile" in node.attr and node.attr["_XlaMustCompile"].b
    return not calls or is_compiled or node.op.endswith("While")


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Sets how many threads each of PyTorch's operations takes, if it has been imported."""
    if (torch := sys.modules.get("torch")) is None:
        yield
        return
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
