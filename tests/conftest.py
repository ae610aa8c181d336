"""Small populations that train in a moment."""

import gc
import importlib.util
import os

import numpy as np
import pytest

import tff_clientdp as cdp
from tff_clientdp.data.population import FederatedData, Partition
from tff_clientdp.runs.loop import Job

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Ray reads this on import, and collecting the tests imports it before the package can set it.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")

HAS_TFF = importlib.util.find_spec("tensorflow_federated") is not None
collect_ignore = [] if HAS_TFF else ["backends/tff"]


gc.set_threshold(100_000)


def pytest_collection_finish():
    # Otherwise each full collection would search all that TensorFlow's import has made.
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def _freeze_survivors():
    """TensorFlow keeps most graphs for good, and they would slow each later collection too."""
    yield
    gc.collect()
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("tff") and not HAS_TFF:
        pytest.skip("needs TensorFlow Federated")


@pytest.fixture(scope="session")
def population():
    """Returns a function from client sizes to a population with three separable classes."""

    def build(sizes, shape=(6,), seed=0):
        rng, sizes = np.random.default_rng(seed), np.array(sizes)
        labels = rng.integers(3, size=sizes.sum() + 60).astype(np.int32)
        centres = rng.normal(size=(3, *shape))
        features = (centres[labels] + rng.normal(size=(len(labels), *shape)) / 2).astype("float32")
        starts = np.cumsum(sizes) - sizes
        return FederatedData(
            "blobs",
            features[60:],
            labels[60:],
            Partition(np.arange(sizes.sum()), starts[:, None], sizes[:, None]),
            features[:60],
            labels[:60],
            classes=("a", "b", "c"),
        )

    return build


@pytest.fixture(scope="session")
def blobs(population):
    return population([5] * 40)


@pytest.fixture(scope="session")
def train():
    """Returns a function that trains without a progress bar, figure or report."""
    from tff_clientdp.runs.loop import run

    def quietly(data, out=None, execution=None, **settings):
        execution = cdp.Execution(progress=False, **(execution or {}))
        record, model = run(data, Job("run", cdp.Settings(**settings)), out, execution)
        return record, np.concatenate([np.ravel(w) for w in model.keras.get_weights()])

    return quietly


@pytest.fixture(scope="session")
def make_encoder(tmp_path_factory):
    """Returns a function that writes a tiny text encoder into a new folder.

    Its tokens are characters. It scales by the largest value in its batch, as quantised encoders
    do, so any batching or padding would show. The vector of "!" is infinite.
    """

    def build(seed=0, width=12, last="Identity", **saving):
        import onnx
        import tokenizers

        letters = ["[UNK]", "!", *"abcdefghijklmnopqrstuvwxyz0123456789"]
        vocabulary = {letter: number for number, letter in enumerate(letters)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="[UNK]"))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        tokenizer.enable_padding(length=300)
        model = onnx.parser.parse_model(
            f"""<ir_version: 8, opset_import: ["": 13]>
            tiny (int64[B, T] input_ids, int64[B, T] attention_mask) => (float[B, T, D] states) {{
                found = Gather(table, input_ids)
                largest = ReduceMax(found)
                scaled = Div(found, largest)
                bent = Tanh(scaled)
                states = {last}(bent)
            }}"""
        )
        table = np.random.default_rng(seed).normal(size=(len(letters), width)).astype(np.float32)
        table[1] = np.inf
        model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
        folder = tmp_path_factory.mktemp("encoder")
        onnx.save(model, folder / "model.onnx", **saving)
        tokenizer.save(str(folder / "tokenizer.json"))
        return folder

    return build


@pytest.fixture
def blank_pictures(monkeypatch):
    """Drawing takes longer than small runs."""
    from matplotlib.figure import Figure

    save = Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda _, *a, **k: save(Figure((1, 1)), *a, **k))
