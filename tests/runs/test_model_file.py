"""`load_model` runs no code that a model file brings along or names."""

import io
import json
import zipfile

import h5py
import numpy as np
import pytest
import tensorflow as tf

import tff_clientdp as cdp
from tff_clientdp.backends.keras.model_file import SavedKeras
from tff_clientdp.backends.linear_model import LinearModel
from tff_clientdp.runs.trained_model import TrainedModel

layers = tf.keras.layers


class Twice(layers.Layer):
    def call(self, x):
        return 2 * x


def save(folder, *body):
    x = inputs = tf.keras.Input((2,))
    for layer in body:
        x = layer(x)
    model = TrainedModel(
        SavedKeras(tf.keras.Model(inputs, layers.Dense(1)(x))), None, None, (0.0, 1.0), 1
    )
    model.save(folder)
    return model


def rewrite(folder, change):
    with zipfile.ZipFile(folder / "model.keras") as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    change(files)
    with zipfile.ZipFile(folder / "model.keras", "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)


def test_layers_arithmetic_and_given_objects_load(tmp_path):
    dense = layers.Dense(3, "relu", kernel_regularizer="l2", kernel_constraint="non_neg")
    inner = tf.keras.Sequential([layers.Reshape((3, 1)), layers.Conv1D(2, 1), layers.Flatten()])
    model = save(tmp_path, dense, inner, lambda x: x[:, :2] / 2 + 1, Twice())
    loaded, rows = cdp.load_model(tmp_path, {"Twice": Twice}), np.eye(2, dtype=np.float32)
    np.testing.assert_array_equal(loaded.keras(rows), model.keras(rows))


@pytest.mark.filterwarnings("ignore")
def test_hdf5_and_folders_are_refused_under_the_name_of_an_archive(tmp_path):
    path = tmp_path / "model.keras"
    save(tmp_path)
    tf.keras.Sequential([tf.keras.Input((2,)), layers.Lambda(lambda x: x)]).save(tmp_path / "m.h5")
    (tmp_path / "m.h5").replace(path)
    with pytest.raises(cdp.InputError, match="HDF5"):
        cdp.load_model(tmp_path)
    path.unlink()
    path.mkdir()
    with pytest.raises(cdp.InputError, match="SavedModel"):
        cdp.load_model(tmp_path)


def test_weights_that_could_be_pickled_are_refused(tmp_path):
    save(tmp_path)
    rewrite(tmp_path, lambda files: files.update({"model.weights.npz": b""}))
    with pytest.raises(cdp.InputError, match=r"model\.weights\.npz"):
        cdp.load_model(tmp_path)


def test_weights_that_lie_in_another_file_are_refused(tmp_path):
    (other := tmp_path / "other.bin").write_bytes(bytes(100))
    layer = layers.Dense(1, input_shape=[2])
    TrainedModel(SavedKeras(tf.keras.Sequential([layer])), None, None, (0.0, 1.0), 1).save(tmp_path)
    assert LinearModel.read((tmp_path / "model.keras").read_bytes()).width == 2

    def point_outside(files):
        with h5py.File(weights := io.BytesIO(files["model.weights.h5"]), "r+") as file:
            name = file.visit(lambda name: name if name.endswith("vars/0") else None)
            del file[name]
            file.create_dataset(name, (2, 1), "f4", external=[(str(other), 0, 8)])
        files["model.weights.h5"] = weights.getvalue()

    rewrite(tmp_path, point_outside)
    assert LinearModel.read((tmp_path / "model.keras").read_bytes()) is None
    with pytest.raises(cdp.InputError, match="lie in other files"):
        cdp.load_model(tmp_path)


def function(module, name):
    return {"module": module, "class_name": "function", "config": name, "registered_name": name}


@pytest.mark.parametrize(
    ("entry", "named"),
    [
        (function("os", "getcwd"), "os.getcwd"),
        (function("builtins", "eval"), "eval"),
        (function("keras.utils", "get_file"), "get_file"),
        ({"module": "this", "class_name": "Layer", "config": {}}, "this.Layer"),
        ({"class_name": "__lambda__", "config": {"value": []}}, "__lambda__"),
        ({"class_name": "DropoutWrapper", "config": {"dropout_fn_type": "lambda"}}, "Lambda"),
        ({"class_name": "TFOpLambda", "config": {"function": "io.write_file"}}, "io.write_file"),
        ({"class_name": "TFSMLayer", "config": {}}, "TFSMLayer"),
    ],
)
def test_a_configuration_that_names_code_is_refused(tmp_path, entry, named):
    def plant(files):
        config = json.loads(files["config.json"])
        config["config"]["layers"][-1]["config"]["activation"] = entry
        files["config.json"] = json.dumps(config)

    save(tmp_path)
    rewrite(tmp_path, plant)
    with pytest.raises(cdp.InputError, match=f"{named}.*could run code"):
        cdp.load_model(tmp_path)
