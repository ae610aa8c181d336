"""Photos from a table's column or a folder, as pixels or through an encoder."""

import io
import shutil

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import tff_clientdp as cdp
from tff_clientdp.cli.main import main
from tff_clientdp.tables import photos
from tff_clientdp.tables.photos import Preprocessing
from tff_clientdp.tables.pretrained.networks import ImageNetwork

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.usefixtures("blank_pictures"),
]
COLUMNS = {"client_column": "id", "label_column": "label", "image_column": "photo"}


def as_bytes(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.fixture(scope="module")
def album(tmp_path_factory):
    """300 clients, each with a photo whose top is bright and one whose bottom is."""
    root, rng, rows = tmp_path_factory.mktemp("album"), np.random.default_rng(0), []
    for number in range(600):
        label, (height, width) = ["top", "bottom"][number % 2], rng.integers(12, 30, 2)
        pixels = rng.integers(90, size=(height, width, 3), dtype=np.uint8)
        pixels[: height // 2] += 150
        name = f"photos/c{number // 2}/{label}/x.{['jpg', 'PNG', 'jpeg'][number % 3]}"
        (root / name).parent.mkdir(parents=True)
        Image.fromarray(pixels[:: 1 - 2 * (number % 2)]).save(root / name)
        rows.append({"id": number // 2, "label": label, "photo": name, "age": number % 7})
    pd.DataFrame(rows).to_csv(root / "table.csv", index=False)
    return root


def test_an_image_is_turned_by_its_exif_and_cut_to_its_centre():
    pixels = np.zeros((40, 120, 3), np.uint8)
    pixels[:20, 40:80] = 255
    upright, exif = Image.fromarray(pixels), Image.Exif()
    exif[0x0112] = 6
    lying = as_bytes(upright.rotate(90, expand=True), "JPEG", exif=exif)
    for content in (as_bytes(upright), lying):
        found = Preprocessing(8, (8, 8))(content)
        assert found[:3, 1:-1].min() > 0.9 and found[5:].max() < 0.1


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK", "I;16", "LA"])
def test_every_kind_of_pixel_gives_the_same_grey(mode):
    grey = Image.fromarray(np.full((9, 2000), 102 * 257, np.uint16))
    image = grey if mode == "I;16" else Image.new("RGB", grey.size, (102,) * 3).convert(mode)
    found = Preprocessing(8, (8, 8))(as_bytes(image, "JPEG" if mode == "CMYK" else "PNG"))
    np.testing.assert_allclose(found, np.full((8, 8, 3), 0.4), atol=0.01)


def test_a_broken_or_oversized_image_is_missing(monkeypatch, tmp_path):
    image, read = Image.linear_gradient("L"), Preprocessing(8, (8, 8))
    whole = as_bytes(image, "JPEG")
    assert read(whole) is not None and photos.content_of(str(tmp_path)) == b""
    for content in (b"", b"words", whole[: len(whole) // 2], as_bytes(image, "GIF")):
        assert read(content) is None
    monkeypatch.setattr(photos, "MAX_PIXELS", 1000)
    assert read(whole) is None


@pytest.mark.parametrize("has_encoder", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_folder_of_photos_trains_and_predicts(
    album, image_encoder, tmp_path, has_encoder, monkeypatch
):
    flags = ["--image-encoder", str(image_encoder)] if has_encoder else ["--rounds", "8"]
    data, run = ["--data", str(album / "photos")], tmp_path / "run"
    line = ["train", *data, *flags, "--seed", "0", "--out", str(run)]
    assert main(line) == 0
    assert main(["predict", str(run), *data, "--out", str(tmp_path / "out.csv")]) == 0
    found = pd.read_csv(tmp_path / "out.csv")
    assert (found["prediction"] == found["photo"].str.split("/").str[1]).mean() > 0.95
    assert cdp.load_results(run).summary["settings"]["model"] == ["scatter", "head"][has_encoder]
    for path in filter(lambda path: path.is_file(), run.iterdir()):
        assert image_encoder.name.encode() not in path.read_bytes()
    # A second start finds all the features under private/.
    monkeypatch.setattr(ImageNetwork if has_encoder else Preprocessing, "__call__", None)
    assert main(line) == 0


def test_paths_start_from_the_table_and_a_row_depends_on_its_own_photo_alone(
    album, image_encoder, tmp_path
):
    copy = shutil.copytree(album, tmp_path / "copy")
    (copy / "photos/c0/top/x.jpg").write_text("not a photo")
    table = pd.read_csv(copy / "table.csv")
    table.assign(photo=table["photo"].str.replace("/", "\\")).to_csv(
        copy / "table.csv", index=False
    )
    options = COLUMNS | {"test": album / "table.csv"}
    for more, lost in [
        ({"image_encoder": image_encoder}, 0),
        ({"ignore_columns": "age", "image_size": 8}, 1),
    ]:
        whole = cdp.from_table(album / "table.csv", **options | more)
        with pytest.warns(UserWarning, match="row 2.*no whole JPEG or PNG"):
            broken = cdp.from_table(copy / "table.csv", **options | more)
        assert np.array_equal(whole.features[1:], broken.features[1 - lost :])
        assert lost or not broken.features[0, :12].any()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"image_column": None}, "name it in --image-column"),
        ({}, "Name 'age' in --ignore-columns"),
        ({"image_column": "age", "ignore_columns": "photo"}, "No path in the column 'age'"),
        ({"image_column": "label"}, "can serve nothing else"),
        ({"image_column": None, "image_encoder": "a/b"}, "Name the column of the photos"),
        ({"image_encoder": "a/b", "image_size": 64}, "a size of its own"),
        ({"image_encoder": "no such place"}, "no folder and no model name"),
    ],
)
def test_a_slip_is_refused_with_its_remedy(album, options, cause):
    with pytest.raises(cdp.InputError, match=cause):
        cdp.from_table(album / "table.csv", **COLUMNS | options)


def test_photos_at_another_depth_are_refused(album, tmp_path):
    copy = shutil.copytree(album / "photos/c0", tmp_path / "c0")
    shutil.copy(copy / "top/x.jpg", tmp_path / "stray.jpg")
    with pytest.raises(cdp.InputError, match=r"CLIENT/CLASS/photo\.jpg.*stray\.jpg"):
        cdp.from_table(tmp_path)
