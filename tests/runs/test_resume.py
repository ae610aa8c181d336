"""Runs that are stopped, resumed, extended and damaged."""

import errno
import json
import os
import shutil
import stat
import zipfile

import numpy as np
import pytest
import tensorflow as tf

import tff_clientdp as cdp
from tff_clientdp.privacy.secret import Secret
from tff_clientdp.runs.loop import finished_record
from tff_clientdp.runs.storage.folder import load_checkpoint, locked

SEED = 918273645
PLAN = {"sampling_rate": 0.1, "noise_multiplier": 1, "accountant": "rdp", "seed": SEED}
FIRST = PLAN | {"rounds": 50, "averaging": 0.5}


@pytest.fixture(scope="module")
def first_half(tmp_path_factory, blobs):
    out = tmp_path_factory.mktemp("run")
    cdp.train(blobs, cdp.Settings(**FIRST), out=out)
    return out


@pytest.fixture
def out(first_half, tmp_path):
    return shutil.copytree(first_half, tmp_path / "run")


def rounds_in(out):
    return json.loads((out / "summary.json").read_bytes())["rounds"]


def test_an_extended_run_carries_its_epsilon_on_and_equals_an_unbroken_one(blobs, train, out):
    assert cdp.load_results(out).summary["epsilon"] == pytest.approx(5.881, abs=0.01)
    record, weights = train(blobs, out, **FIRST | {"rounds": 100})
    assert record.summary["epsilon"] == pytest.approx(7.899, abs=0.01)
    assert not (out / "report.html").exists()
    assert np.array_equal(weights, train(blobs, **FIRST | {"rounds": 100})[1])


def test_a_larger_budget_calibrates_only_the_rounds_to_come(blobs, train, tmp_path):
    before = train(blobs, tmp_path, rounds=4, epsilon=1)[0].summary
    with pytest.raises(cdp.InputError, match="already spent"):
        train(blobs, tmp_path, rounds=400, epsilon=0.5)
    with pytest.raises(cdp.InputError, match="spent"):
        train(blobs, tmp_path, rounds=8, epsilon=1)
    with pytest.raises(cdp.InputError, match=r"epsilon: was 1\.0, now 2\.0"):
        train(blobs, tmp_path, rounds=4, epsilon=2)
    after = train(blobs, tmp_path, rounds=6, epsilon=2)[0].summary
    assert after["noise_multiplier"][:4] == [before["noise_multiplier"]] * 4
    assert after["epsilon"] == cdp.epsilon(after["noise_multiplier"], 19 / 40) <= 2
    longer = train(blobs, tmp_path, rounds=7)[0].summary
    assert longer["noise_multiplier"] == [*after["noise_multiplier"], after["noise_multiplier"][-1]]
    assert longer["epsilon"] > 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"noise_multiplier": 2}, r"noise_multiplier: was 1\.0, now 2\.0"),
        ({"noise_multiplier": 2, "rounds": 60}, "noise_multiplier: was"),
        ({"batch_size": 3}, "batch_size: was 100, now 3"),
        ({"clipping": "fixed"}, "clipping: was adaptive, now fixed"),
        ({"rounds": 10}, "rounds: was 50, now 10"),
        ({"seed": None}, "seed: differs"),
    ],
)
def test_changed_settings_are_refused_with_the_difference(blobs, train, out, change, message):
    with pytest.raises(cdp.InputError, match=message) as refusal:
        train(blobs, out, **FIRST | change)
    assert str(SEED) not in str(refusal.value)
    assert rounds_in(out) == 50


def test_changed_data_is_refused(population, train, out):
    data = population([5] * 40)
    data.features[7, 0] += 1
    with pytest.raises(cdp.InputError, match="other data"):
        train(data, out, **FIRST)


def test_a_changed_model_function_is_refused(blobs, train, tmp_path):
    def model():
        return tf.keras.Sequential([tf.keras.layers.Dense(3, activation)])

    activation = "tanh"
    train(blobs, tmp_path, model=model, rounds=1)
    activation = "relu"
    with pytest.raises(cdp.InputError, match=r"was Dense\(units=3, activation=tanh"):
        train(blobs, tmp_path, model=model, rounds=1)


def network(first=0.5, base=1.0, penalty=0.01, slope=1.0):
    def build():
        layers, constant = tf.keras.layers, tf.keras.initializers.Constant
        frozen = layers.Dense(4, kernel_initializer=constant(base), trainable=False)
        given = layers.Dense(4, kernel_initializer=constant(first))
        drawn = layers.Dense(3, kernel_regularizer=tf.keras.regularizers.L2(penalty))
        drawn_once = layers.Dense(4, kernel_initializer=shared)
        return tf.keras.Sequential([frozen, given, layers.Rescaling(slope), drawn_once, drawn])

    shared = tf.keras.initializers.HeNormal()
    return build


@pytest.fixture(scope="module")
def own_model(tmp_path_factory, blobs, train):
    out = tmp_path_factory.mktemp("own")
    train(blobs, out, model=network(), rounds=1, clipping="none")
    return out


@pytest.mark.parametrize(
    ("edit", "difference"),
    [
        ({"first": 0.4}, r"trainable weight 1, of shape \(4, 4\) is given otherwise"),
        ({"base": 2.0}, "frozen weight 1"),
        ({"penalty": 0.02}, "its penalties differ"),
        ({"slope": 2.0}, "its outputs differ"),
    ],
)
def test_an_edit_that_keeps_the_layers_is_refused_too(blobs, own_model, edit, difference):
    settings = cdp.Settings(model=network(**edit), rounds=1, clipping="none")
    with pytest.raises(cdp.InputError, match=difference):
        finished_record(blobs, settings, load_checkpoint(own_model), own_model, "run")


def test_random_first_weights_are_no_change_and_frozen_ones_are_written_once(
    blobs, train, own_model, tmp_path
):
    out = shutil.copytree(own_model, tmp_path / "run")
    (frozen,) = out.glob("private/frozen-*.npz")
    written = frozen.stat().st_ino
    assert train(blobs, out, model=network(), rounds=2, clipping="none")[0].summary["rounds"] == 2
    assert frozen.stat().st_ino == written
    assert not [name for name in np.load(out / "private/checkpoint.npz") if "frozen" in name]


@pytest.mark.parametrize("damage", ["cut", "flipped", "emptied"])
def test_a_damaged_checkpoint_is_named_and_its_copy_goes_on(blobs, train, out, damage):
    path = out / "private" / "checkpoint.npz"
    content = bytearray(path.read_bytes())
    content[content.index(b"history/clip_norm.npy") + 400] ^= 1
    path.write_bytes({"cut": content[:-99], "flipped": content, "emptied": b""}[damage])
    with pytest.warns(UserWarning, match=r"checkpoint\.npz is damaged.*backup\.npz"):
        assert train(blobs, out, **FIRST | {"rounds": 51})[0].summary["rounds"] == 51


def test_an_older_checkpoint_cannot_forget_spent_privacy(blobs, train, out, first_half):
    train(blobs, out, **FIRST | {"rounds": 52})
    shutil.copytree(first_half / "private", out / "private", dirs_exist_ok=True)
    with pytest.raises(cdp.InputError, match="forget spent privacy"):
        train(blobs, out, **FIRST)


def test_a_full_disk_keeps_the_last_good_state(blobs, train, out, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(cdp.InputError, match="No space left"):
            train(blobs, out, **FIRST | {"rounds": 52})
    assert rounds_in(out) == 50
    assert cdp.load_model(out).classes == blobs.classes
    assert not list(out.rglob("*.partial"))
    assert train(blobs, out, **FIRST | {"rounds": 52})[0].summary["rounds"] == 52


def test_a_folder_has_one_writer(blobs, train, out):
    with locked(out), pytest.raises(cdp.InputError, match="Another process"):
        train(blobs, out, **FIRST)


def test_the_secret_is_the_owners_alone_and_in_nothing_meant_for_sharing(first_half):
    private = first_half / "private"
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (private, *private.glob("*.npz"))]
    assert modes == [0o700, 0o600, 0o600]
    secret = Secret.from_seed(SEED)
    key = secret.noise_key()
    traces = [
        secret.value,
        key.tobytes(),
        *(str(t).encode() for t in (secret.value.hex(), *key, SEED)),
    ]
    with zipfile.ZipFile(first_half / "model.keras") as model:
        shared = [model.read(name) for name in model.namelist()]
    shared += [path.read_bytes() for path in first_half.iterdir() if path.is_file()]
    assert len(shared) > 6
    assert not any(trace in content for trace in traces for content in shared)


def test_a_pickle_in_a_checkpoint_is_not_run(blobs, train, out):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(out / "ran"),)

    np.savez(out / "private" / "checkpoint.npz", header=np.array([Trap()], object))
    with pytest.warns(UserWarning, match="damaged"):
        train(blobs, out, **FIRST)
    assert not (out / "ran").exists()


def test_copies_of_an_unseeded_run_go_on_with_different_noise(blobs, train, tmp_path):
    plan = {"noise_multiplier": 3, "sampling_rate": 1}
    train(blobs, tmp_path / "a", rounds=1, **plan)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    first, second = (train(blobs, tmp_path / name, rounds=2, **plan)[1] for name in "ab")
    assert np.abs(first - second).min() > 0
