"""Where a model can't be loaded, the message names a remedy that works."""

import zipfile

import numpy as np
import pytest
import tensorflow as tf

import tff_clientdp as cdp
from tff_clientdp.backends.keras.model_file import SavedKeras
from tff_clientdp.runs.trained_model import TrainedModel


def twice(x):
    return 2 * x


def network(function):
    layers = tf.keras.layers
    return tf.keras.Sequential([tf.keras.Input((6,)), layers.Lambda(function), layers.Dense(3)])


def test_repeating_the_run_returns_a_model_with_a_lambda(blobs, train, tmp_path):
    settings = {"model": lambda: network(lambda x: 2 * x), "rounds": 1, "noise_multiplier": 2}
    first, weights = train(blobs, tmp_path, **settings)
    with pytest.raises(cdp.InputError, match="repeat its train call"):
        cdp.load_model(tmp_path)
    again, same = train(blobs, tmp_path, **settings)
    assert np.array_equal(weights, same) and again.summary == first.summary


def test_a_file_of_the_other_keras_is_named_as_such(tmp_path):
    TrainedModel(SavedKeras(network(twice)), None, None, (0.0, 1.0), 1).save(tmp_path)
    other = "2.14.0" if hasattr(tf.keras, "ops") else "3.16.0"
    with zipfile.ZipFile(tmp_path / "model.keras", "w") as archive:
        archive.writestr("metadata.json", f'{{"keras_version": "{other}"}}')
        archive.writestr("config.json", "{}")
    with pytest.raises(cdp.InputError, match=f"saved by Keras {other}.*repeat its train call"):
        cdp.load_model(tmp_path)
