import numpy as np
import pytest
import tensorflow as tf

from tff_clientdp.backends.keras.scattering import Scattering
from tff_clientdp.errors import InputError


def random_images(*shape):
    return np.random.default_rng(0).random(shape, np.float32)


@pytest.mark.parametrize(
    ("shape", "coarse", "size"),
    [
        ((28, 28, 1), False, 1920),
        ((8, 8, 1), True, 864),
        ((1, 5, 1), True, 864),
        ((40, 31, 3), False, 2028),
    ],
)
def test_any_image_gives_features_of_norm_one(shape, coarse, size):
    features = Scattering(coarse)(random_images(3, *shape)).numpy()
    assert features.shape == (3, size)
    np.testing.assert_allclose(np.linalg.norm(features, axis=1), 1, atol=1e-5)


def test_a_blank_image_gives_zeros_and_a_dot_or_line_stays_finite():
    images = np.zeros((4, 28, 28, 1), np.float32)
    images[1, 27, 27] = images[2, 27] = 1
    images[3, :, :, 0] = np.eye(28)
    features = Scattering()(images).numpy()
    assert not features[0].any()
    np.testing.assert_allclose(np.linalg.norm(features[1:], axis=1), 1, atol=1e-5)


def test_features_depend_on_no_other_image():
    # Otherwise one client could move another's update, and the clip norm would not bound it.
    images = random_images(5, 28, 28, 1)
    np.testing.assert_allclose(Scattering()(images)[:1], Scattering()(images[:1]), atol=1e-4)


def test_a_shifted_and_slanted_shape_keeps_its_features():
    upright = np.zeros((28, 28, 1), np.float32)
    upright[5:21, 8:11] = upright[18:21, 8:18] = 1
    moved = np.stack([np.roll(row, y // 3, axis=0) for y, row in enumerate(np.roll(upright, 3, 0))])
    first, same, other = Scattering()(np.stack([upright, moved, upright[::-1]])).numpy()
    assert first @ same > 0.8 > 0.5 > first @ other


def test_colour_is_kept():
    red = random_images(1, 8, 8, 3) * np.float32([1, 0, 0])
    first, second = Scattering()(np.concatenate([red, red[..., ::-1]])).numpy()
    assert first @ second < 0.9


@pytest.mark.parametrize("coarse", [False, True])
def test_a_saved_model_takes_raw_images(tmp_path, coarse):
    model = tf.keras.Sequential([tf.keras.Input((8, 8, 1)), Scattering(coarse)])
    path = str(tmp_path / "model.keras")
    model.save(path)
    images = random_images(2, 8, 8, 1)
    assert not model.weights
    loaded = tf.keras.models.load_model(path)
    np.testing.assert_allclose(loaded.predict_on_batch(images), model(images), atol=1e-4)


def test_rows_of_a_table_are_refused():
    with pytest.raises(InputError, match="needs images"):
        Scattering()(random_images(2, 64))
