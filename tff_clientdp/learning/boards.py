"""Logs a run's rounds for TensorBoard."""

from pathlib import Path

import pandas as pd
import tensorflow as tf


class Board:
    def __init__(self, folder: Path) -> None:
        self._writer = tf.summary.create_file_writer(str(folder))

    def log(self, rounds: pd.DataFrame) -> None:
        with self._writer.as_default():
            for number, row in rounds.set_index("round").iterrows():
                for name, value in row.dropna().items():
                    tf.summary.scalar(name, value, step=number)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
