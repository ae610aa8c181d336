"""How TensorFlow is started and spread over the cores."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import joblib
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
        tf = importlib.import_module("tensorflow")
        tf.config.list_physical_devices()
        return tf
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)


def require_tff() -> None:
    """Refuses, with the remedy, where TensorFlow Federated isn't installed."""
    if importlib.util.find_spec("tensorflow_federated") is None:
        raise InputError(
            "This needs TensorFlow Federated, which runs only on Python 3.11 and Linux x86-64. "
            "There, in a clone of tff_clientdp, run: pip install '.[tff-support]' && "
            "pip install --no-deps tensorflow-federated==0.87.0"
        )


def graph(
    function: Callable[..., Any], *specs: Any, users_code: bool = False
) -> Callable[..., Any]:
    """Traces `function` once, for good. Only users' code may need autograph, which is slow."""
    import tensorflow as tf

    return tf.function(function, autograph=users_code).get_concrete_function(*specs)


def lightly_called(traced: Any) -> Callable[..., Any]:
    """Returns a graph as a function of arrays or tensors that skips Python's checks of them.

    Those take as long as training several small clients, and hold up every other thread.
    """
    import tensorflow as tf

    captured = traced.captured_inputs

    def call(*values: Any) -> Any:
        return traced._call_flat(list(map(tf.convert_to_tensor, tf.nest.flatten(values))), captured)

    return call


def seed_models(seed: int) -> None:
    """Fixes the first weights of the models that are built next."""
    import tensorflow as tf

    tf.keras.utils.set_random_seed(seed)


def require_full_precision() -> None:
    """Keeps matrix products in float32, which the bounds on norms and clipped sums assume."""
    import tensorflow as tf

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
    import tensorflow as tf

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
