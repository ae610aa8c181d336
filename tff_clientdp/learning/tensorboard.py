"""Logs a run's rounds for TensorBoard."""

from pathlib import Path

import pandas as pd
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

# TensorFlow's own writer would note the machine's name, and when each round ended.
_FILE = "events.out.tfevents.0.rounds"


class Board:
    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._writer = RecordWriter((folder / _FILE).open("ab"))

    def log(self, rounds: pd.DataFrame) -> None:
        for number, row in rounds.set_index("round").iterrows():
            values = [Summary.Value(tag=name, simple_value=x) for name, x in row.dropna().items()]
            self._writer.write(
                Event(step=number, summary=Summary(value=values)).SerializeToString()
            )
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
