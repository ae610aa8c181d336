import dataclasses
import functools
import gzip
import hashlib
import http.server
import struct
import threading

import numpy as np
import pytest

from tff_clientdp.data import built_in, downloads
from tff_clientdp.data.built_in import load_data
from tff_clientdp.errors import InputError

SMALL = {"clients": 5, "examples_per_client": 4}


def idx_bytes(values):
    header = bytes([0, 0, 8, values.ndim]) + struct.pack(f">{values.ndim}I", *values.shape)
    return header + values.astype(np.uint8).tobytes()


IMAGES = np.arange(20 * 6).reshape(20, 2, 3) * 2
LABELS = np.arange(20) % 2 * 2 + 1
CONTENTS = [idx_bytes(values) for values in (IMAGES, LABELS, IMAGES[:6], LABELS[:6])]


def write_folder(folder, names=downloads.FILE_NAMES):
    folder.mkdir(parents=True)
    for name, content in zip(names, CONTENTS, strict=True):
        (folder / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return folder


def labels_by_client(data):
    rows = data.partition.rows(np.arange(data.clients))
    return data.labels[rows].reshape(data.clients, -1)


def test_digits_defaults():
    data = load_data()
    assert (data.name, data.clients, data.features.shape[1:]) == ("digits", 1000, (8, 8, 1))
    assert (data.features.dtype, data.labels.dtype) == (np.float32, np.int32)
    assert (data.features.min(), data.features.max()) == (0, 1)
    assert len(data.labels) + len(data.test_labels) == 1797
    assert np.ptp(np.bincount(data.test_labels)) <= 2
    assert any("not an image" in fact for fact in data.public_facts)


def test_validation_comes_out_of_the_training_images():
    whole, tuning = load_data(), load_data(validation=True)
    assert len(tuning.test_labels) == pytest.approx(len(whole.labels) / 6, abs=1)
    both = np.concatenate([tuning.features, tuning.test_features])
    assert sorted(x.tobytes() for x in both) == sorted(x.tobytes() for x in whole.features)


@pytest.mark.parametrize("partition", built_in.PARTITIONS)
@pytest.mark.parametrize(("clients", "size"), [(1, 1), (7, 9), (3000, 20), (2, 1437)])
def test_partitions_are_exact_and_repeatable(partition, clients, size):
    load = functools.partial(
        load_data, clients=clients, examples_per_client=size, partition=partition
    )
    data = load()
    assert labels_by_client(data).shape == (clients, size)
    assert (data.partition.sizes() == size).all()
    assert data.fingerprint() == load().fingerprint()
    rows = data.partition.rows(np.arange(clients))
    said = any("not an image" in fact for fact in data.public_facts)
    assert said == (len(set(rows)) < len(rows))


@pytest.mark.parametrize(
    ("options", "low", "high"),
    [
        ({"partition": "shards"}, 1.7, 2.2),
        ({"partition": "iid"}, 8, 10),
        ({"partition": "dirichlet", "dirichlet_alpha": 0.001}, 1, 1.2),
        ({"partition": "dirichlet", "dirichlet_alpha": 100}, 8, 10),
    ],
)
def test_labels_per_client(options, low, high):
    assert low <= np.mean([len(set(row)) for row in labels_by_client(load_data(**options))]) <= high


@pytest.mark.parametrize("clients", [100, 1000])
def test_shards_use_every_image_equally_often(clients):
    partition = built_in.shards(np.arange(60_000) % 10, clients, 600)
    assert (np.bincount(partition.rows(np.arange(clients))) == clients // 100).all()


def test_a_million_clients_take_a_few_bytes_each():
    partition = built_in.shards(np.arange(60_000) % 10, 10**6, 600)
    assert partition.order.nbytes + partition.starts.nbytes + partition.lengths.nbytes < 20e6


@pytest.mark.parametrize(
    "options",
    [
        {"clients": 0},
        {"clients": 10**9},
        {"examples_per_client": 5000},
        {"partition": "sorted"},
        {"dirichlet_alpha": float("nan")},
    ],
)
def test_bad_arguments_are_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        load_data(**options)


def test_an_unknown_source_lists_the_known_ones():
    with pytest.raises(InputError, match="digits, mnist, fashion-mnist"):
        load_data("minst")


@pytest.mark.parametrize(
    "rename",
    [
        str,
        "{}.gz".format,
        lambda name: name.replace("-idx", ".idx"),
        lambda name: f"emnist-digits-{name.replace('t10k', 'test')}.gz",
    ],
)
def test_idx_folder(tmp_path, rename):
    data = load_data(write_folder(tmp_path / "mine", map(rename, downloads.FILE_NAMES)), **SMALL)
    assert (data.name, data.classes, data.labels[:2].tolist()) == ("mine", ("1", "3"), [0, 1])
    np.testing.assert_allclose(data.features[..., 0], IMAGES / 255, rtol=1e-6)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        (0, CONTENTS[0][:-1], "truncated"),
        (0, gzip.compress(CONTENTS[0])[:-12], "truncated"),
        (0, b"", "empty"),
        (0, CONTENTS[0] + b"x", "too long"),
        (0, b"<html>Not found, sorry</html>", "not an IDX file"),
        (0, CONTENTS[1], "swapped"),
        (1, CONTENTS[3], "6 labels"),
        (2, idx_bytes(np.zeros((6, 3, 3))), r"\(3, 3\)"),
    ],
    ids=range(8),
)
def test_a_bad_idx_file_is_named_with_the_cause(tmp_path, file, content, cause):
    folder = write_folder(tmp_path / "mine")
    (folder / downloads.FILE_NAMES[file]).write_bytes(content)
    with pytest.raises(InputError, match=f"{downloads.FILE_NAMES[file]}.*{cause}"):
        load_data(folder, **SMALL)


def test_a_missing_idx_file_is_named(tmp_path):
    folder = write_folder(tmp_path / "mine")
    (folder / downloads.FILE_NAMES[3]).unlink()
    with pytest.raises(InputError, match="lacks t10k-labels"):
        load_data(folder)


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Serves a small stand-in for MNIST on loopback, behind a mirror that has nothing."""
    folder = write_folder(tmp_path / "site", [f"{name}.gz" for name in downloads.FILE_NAMES])
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/"
        stand_in = dataclasses.replace(
            downloads.MNIST,
            mirrors=(url + "gone/", url),
            checksums=tuple(hashlib.sha256(content).hexdigest() for content in CONTENTS),
        )
        monkeypatch.setitem(downloads.DOWNLOADS, "mnist", stand_in)
        monkeypatch.setenv("TFF_CLIENTDP_DATA", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder
        server.shutdown()


def test_downloads_once(served):
    first = load_data("mnist", **SMALL)
    for path in served.iterdir():
        path.unlink()
    assert (first.name, first.fingerprint()) == ("mnist", load_data("mnist", **SMALL).fingerprint())


def test_a_wrong_download_is_dropped_and_says_how_to_supply_the_files(served, tmp_path):
    (served / f"{downloads.FILE_NAMES[0]}.gz").write_bytes(b"something else")
    with pytest.raises(InputError, match=r"(?s)404.*checksum differs.*Put .*TFF_CLIENTDP_DATA"):
        load_data("mnist", **SMALL)
    assert not list((tmp_path / "cache" / "mnist").iterdir())


def test_supplied_files_count_if_their_content_matches(served, tmp_path):
    for path in served.iterdir():
        path.unlink()
    folder = write_folder(tmp_path / "cache" / "mnist")
    assert load_data("mnist", **SMALL).clients == 5
    (folder / downloads.FILE_NAMES[1]).write_bytes(idx_bytes(LABELS[::-1]))
    with pytest.raises(InputError, match=r"train-labels.*checksum differs"):
        load_data("mnist", **SMALL)
