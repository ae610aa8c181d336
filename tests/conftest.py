"""Small populations that train in a moment."""

import functools
import gc
import importlib.util
import json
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
collect_ignore = ["backends/tff"] * (not HAS_TFF)
collect_ignore += ["backends/torch"] * (importlib.util.find_spec("peft") is None)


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


@pytest.fixture(scope="session")
def image_encoder(tmp_path_factory):
    """A folder with a tiny one, whose features are the mean colours of an image's four corners."""
    import onnx

    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 13]>
        tiny (float[B, 3, 8, 8] pixel_values) => (float[B, 12] pooler_output) {
            corners = AveragePool <kernel_shape = [4, 4], strides = [4, 4]> (pixel_values)
            pooler_output = Flatten(corners)
        }"""
    )
    onnx.save(model, (folder := tmp_path_factory.mktemp("image_encoder")) / "model.onnx")
    config = {"size": 8, "do_normalize": True, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (folder / "preprocessor_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="session")
def make_language_model(tmp_path_factory):
    """Returns a function that writes a tiny one with random weights. Its tokens are characters."""

    @functools.cache
    def build(architecture="gpt2"):
        import tokenizers
        import torch
        import transformers

        letters = ["<end>", "?", *" abcdefghijklmnopqrstuvwxyz"]
        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
        sizes |= {"intermediate_size": 24, "ffn_dim": 24, "word_embed_proj_dim": 16, "head_dim": 8}
        sizes |= {"num_key_value_heads": 2, "max_position_embeddings": 48, "initializer_range": 0.3}
        tokens = {
            "vocab_size": len(letters),
            "eos_token_id": 0,
            "bos_token_id": 0,
            "pad_token_id": 1,
        }
        config = transformers.AutoConfig.for_model(architecture, **sizes, **tokens)
        torch.manual_seed(0)
        folder = tmp_path_factory.mktemp(architecture)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
        numbers = {letter: number for number, letter in enumerate(letters)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, [], unk_token="?"))
        tokenizer.decoder = tokenizers.decoders.Fuse()
        tokenizer.save(str(folder / "tokenizer.json"))
        return folder

    return build


@pytest.fixture
def blank_pictures(monkeypatch):
    """Drawing takes longer than small runs."""
    from matplotlib.figure import Figure

    save = Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda _, *a, **k: save(Figure((1, 1)), *a, **k))
