"""Shows a run's rounds as they are saved: on a progress bar, and in TensorBoard."""

import contextlib
from decimal import ROUND_CEILING, Context
from pathlib import Path

from tqdm import tqdm

from tff_clientdp.learning.tensorboard import Board
from tff_clientdp.runs.storage.records import RunRecord


class Progress(contextlib.AbstractContextManager):
    def __init__(
        self, label: str, done: int, rounds: int, visible: bool, tensorboard: Path | None
    ) -> None:
        self._shown = done
        self._bar = tqdm(
            desc=label,
            initial=done,
            total=rounds,
            disable=not visible,
            bar_format="{desc:<14} {bar:20} round {n}/{total}{postfix} [{elapsed}<{remaining}]",
        )
        self._board = Board(tensorboard) if tensorboard else None

    def show(self, record: RunRecord) -> None:
        summary = record.summary
        figures = {
            "accuracy": summary["accuracy"],
            "RMSE": summary["rmse"],
            "ε": _rounded_up(summary["epsilon"]),
            "nominal ε": _rounded_up(summary["nominal_epsilon"]),
            "clip norm": summary["clip_norm"],
        }
        known = [f"{name} {value:.3g}" for name, value in figures.items() if value is not None]
        self._bar.set_postfix_str(", ".join(known), refresh=False)
        self._bar.update(summary["rounds"] - self._shown)
        if self._board is not None:
            self._board.log(record.rounds[self._shown :])
        self._shown = summary["rounds"]

    def __exit__(self, *error: object) -> None:
        self._bar.close()
        if self._board is not None:
            self._board.close()


def _rounded_up(epsilon: float | None) -> float | None:
    return epsilon and float(Context(3, ROUND_CEILING).create_decimal(repr(epsilon)))
