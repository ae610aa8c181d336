"""How a run is carried out. Nothing here changes its result beyond rounding. No TensorFlow."""

from dataclasses import dataclass

from tff_clientdp.runs.declaration import SWITCH, Form, check_fields, choice, count, setting

_ADDRESS = Form(str, "local|ADDRESS", lambda _, address: address)


@dataclass(frozen=True, kw_only=True)
class Execution:
    """Where and how visibly a run trains. It may change when a run resumes.

    `progress` shows a bar on standard error. docs/reference.md describes the other fields.
    """

    engine: str = setting(
        choice(("fast", "tff")), "`tff` is TensorFlow Federated's own runtime", "fast", preset=True
    )
    workers: int | None = setting(
        count(at_most=10_000), "Threads, or Ray workers", rule="one for each core"
    )
    ray: str | None = setting(_ADDRESS, "Spread the runs, or one run's cohort, over Ray")
    progress: bool = True
    tensorboard: bool = setting(
        SWITCH, "Log the rounds to `tensorboard/` in the run's folder", False, preset=True
    )

    def __post_init__(self) -> None:
        check_fields(self)
