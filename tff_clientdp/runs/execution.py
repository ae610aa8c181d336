"""How a run is carried out. Nothing here changes its result beyond rounding. No TensorFlow."""

from dataclasses import dataclass

from tff_clientdp.errors import check_choice, check_count

ENGINES = ("fast", "tff")


@dataclass(frozen=True, kw_only=True)
class Execution:
    """Where and how visibly a run trains. It may change when a run resumes.

    Attributes:
        engine: `fast`, or `tff` for TensorFlow Federated's own runtime.
        workers: Threads on this machine, or workers on Ray. One for each core by default.
        ray: `local`, or the address of a Ray cluster.
        progress: Whether to show a progress bar on standard error.
        tensorboard: Whether to log the rounds to `tensorboard/` in the run's folder.
    """

    engine: str = "fast"
    workers: int | None = None
    ray: str | None = None
    progress: bool = True
    tensorboard: bool = False

    def __post_init__(self) -> None:
        check_choice("engine", self.engine, ENGINES)
        if self.workers is not None:
            check_count("workers", self.workers, at_most=10_000)
