"""A text column as a pretrained encoder's vectors, less their mean and at one scale.

Only an ONNX graph and a tokenizer's JSON are read. Both are data, so no downloaded code is run.
No directions are fitted. Principal components of a few hundred test texts would lie close to
single clients' vectors, and the vectors' own variances already put the useful directions first.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import joblib
import numpy as np
from scipy import sparse
from tqdm import tqdm

from tff_clientdp.errors import InputError
from tff_clientdp.privacy.statistics import ClientIndex
from tff_clientdp.privacy.sums import FEW_CLIENTS, TEXT_CENTRES, Sums
from tff_clientdp.tables import cells
from tff_clientdp.tables.features import STEPS, Lookup, on_grid
from tff_clientdp.tables.table import Table

_GRAPHS, _TOKENIZER = ("onnx/model.onnx", "model.onnx"), "tokenizer.json"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_MAX_TOKENS = 256
# A tokenizer reads all of a text before it cuts it.
_MAX_CHARACTERS = 40 * _MAX_TOKENS
_TEXTS_AT_ONCE = 1024
_REMEDY = (
    "Give --text-encoder (text_encoder=) a Hugging Face name such as Xenova/all-MiniLM-L6-v2, or "
    f"a folder that holds {_TOKENIZER} and {' or '.join(_GRAPHS)}."
)
_REMEDY_FOR_STORED = (
    "Give a folder with the files that the model was trained with, as predict's --text-encoder "
    "(load_model's text_encoder=)."
)


@dataclass(frozen=True)
class Pin:
    """Which encoder an encoding needs, as JSON values.

    Attributes:
        sha256: That of the graph and the tokenizer.
        name: Its name on Hugging Face, if it came from there.
        folder: Otherwise its path, which is not for sharing.
        commit: That of its repository on Hugging Face.
    """

    sha256: str
    name: str | None = None
    folder: str | None = None
    commit: str | None = None

    def at(self, source: str | Path) -> Pin:
        """Returns the same encoder, to be looked for in another place."""
        return Pin(self.sha256, *_locate(source))


@dataclass(frozen=True, eq=False)
class Encoder:
    """Gives each text a vector, and remembers it for as long as this object lives."""

    pin: Pin
    _known: dict[str, np.ndarray] = field(default_factory=dict, repr=False)

    @classmethod
    def find(cls, source: str | Path) -> Encoder:
        name, folder = _locate(source)
        files, commit = _read(Pin("", name, folder), _REMEDY)
        return cls(Pin(_digest(files), name, folder, commit))

    def embed(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Returns float32 vectors of length 1, or 0 where the encoder makes nothing of a text."""
        if new := [text for text in dict.fromkeys(texts) if text not in self._known]:
            vectors = _on_all_cores(Session(*self._files()), new)
            shown = tqdm(vectors, "Encoding text", len(new), leave=False, disable=None, delay=2)
            self._known.update(zip(new, shown, strict=True))
        return [self._known[text] for text in texts]

    def _files(self) -> tuple[bytes, bytes]:
        pin = self.pin
        if not (pin.name or pin.folder):
            raise InputError(
                "This model's text encoder came from a folder, whose path is not shared. "
                + _REMEDY_FOR_STORED
            )
        files, _ = _read(pin, _REMEDY_FOR_STORED)
        if _digest(files) != pin.sha256:
            raise InputError(
                f"{pin.name or pin.folder} is not this model's text encoder: the hash of its files "
                f"differs. {_REMEDY_FOR_STORED}"
            )
        return files


class Session:
    """A text goes through alone, unpadded and on one thread, so no other can move its rounding."""

    def __init__(self, graph: bytes, tokenizer: bytes) -> None:
        # Unless told before its import, onnxruntime reports its use to its makers.
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime
        import tokenizers

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        # Weights in further files would escape the hash.
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", os.devnull
        )
        with _refusing_failures():
            self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
            self._tokenizer = tokenizers.Tokenizer.from_buffer(tokenizer)
        own_limit = (self._tokenizer.truncation or {}).get("max_length", _MAX_TOKENS)
        self._tokenizer.enable_truncation(min(own_limit, _MAX_TOKENS))
        self._tokenizer.no_padding()
        self._inputs = {
            each.name: np.int32 if "int32" in each.type else np.int64
            for each in self._session.get_inputs()
        }
        outputs = [each.name for each in self._session.get_outputs()]
        self._output = "sentence_embedding" if "sentence_embedding" in outputs else outputs[0]
        first, other, again = map(self._pooled, ("a short text", "another", "a short text"))
        is_vector = first.shape == other.shape == (first.size,) and np.isfinite(first).all()
        if not (is_vector and first.any() and np.array_equal(first, again)):
            raise InputError(f"The text encoder gives no fixed vector for a text. {_REMEDY}")
        self._nothing = np.zeros(len(first), np.float32)

    def __call__(self, text: str) -> np.ndarray:
        vector = self._pooled(text)
        length = np.sqrt(np.square(vector).sum())
        return (vector / length).astype(np.float32) if 0 < length < np.inf else self._nothing

    def _pooled(self, text: str) -> np.ndarray:
        with _refusing_failures(), np.errstate(all="ignore"):
            tokens = self._tokenizer.encode(
                text[:_MAX_CHARACTERS].encode(errors="replace").decode()
            )
            if not tokens.ids:
                return np.zeros(0)
            known = {
                "input_ids": tokens.ids,
                "attention_mask": tokens.attention_mask,
                "token_type_ids": tokens.type_ids,
            }
            given = {
                n: np.array([known[n]], kind) for n, kind in self._inputs.items() if n in known
            }
            output = self._session.run([self._output], given)[0][0].astype(np.float64)
            return output.mean(axis=0) if output.ndim == 2 else output


@contextlib.contextmanager
def _refusing_failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Neither library's errors have a narrower base.
        raise InputError(f"The text encoder can't be run: {error}\n{_REMEDY}") from error


def _on_all_cores(network: Session, texts: list[str]) -> Iterator[np.ndarray]:
    with ThreadPoolExecutor(joblib.cpu_count()) as threads:
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            yield from threads.map(network, texts[start : start + _TEXTS_AT_ONCE])


def _locate(source: str | Path) -> tuple[str | None, str | None]:
    """Returns a name on Hugging Face, or else a folder."""
    if isinstance(source, str | Path) and source and os.path.isdir(os.path.expanduser(source)):
        return None, str(Path(source).expanduser().resolve())
    if isinstance(source, str) and _HUB_NAME.fullmatch(source):
        return source, None
    raise InputError(f"The text encoder {str(source)!r} is no folder and no model name. {_REMEDY}")


def _read(pin: Pin, remedy: str) -> tuple[tuple[bytes, bytes], str | None]:
    """Returns the files, and any commit that they came from."""
    try:
        graph, tokenizer = _in_folder(Path(pin.folder)) if pin.folder else _from_hub(pin)
        return (graph.read_bytes(), tokenizer.read_bytes()), _commit_of(
            tokenizer
        ) if pin.name else None
    except Exception as error:  # The hub's errors change with its HTTP library.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Couldn't get the text encoder {pin.folder or pin.name}: {cause}\n{remedy}"
        ) from error


def _commit_of(tokenizer: Path) -> str | None:
    """The hub's cache keeps each commit's files in a folder of that name."""
    return tokenizer.parent.name if tokenizer.parent.parent.name == "snapshots" else None


def _in_folder(folder: Path) -> tuple[Path, Path]:
    graphs = [folder / name for name in _GRAPHS]
    return next(filter(Path.is_file, graphs), graphs[0]), folder / _TOKENIZER


def _from_hub(pin: Pin) -> tuple[Path, Path]:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    def fetch(file: str, commit: str | None) -> Path:
        cached = try_to_load_from_cache(str(pin.name), file, revision=commit)
        if isinstance(cached, str):
            return Path(cached)
        return Path(hf_hub_download(str(pin.name), file, revision=commit))

    tokenizer = fetch(_TOKENIZER, pin.commit)
    commit = _commit_of(tokenizer)
    if pin.sha256 and commit and not pin.commit:
        # Only its hash is known, so any commit in the cache may be the one.
        for files in map(_in_folder, sorted(tokenizer.parent.parent.iterdir())):
            if (
                all(map(Path.is_file, files))
                and _digest([*map(Path.read_bytes, files)]) == pin.sha256
            ):
                return files
    return fetch(_GRAPHS[0], commit), tokenizer


def _digest(files: Sequence[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(file).digest() for file in files)).hexdigest()


# The variance of a column's features, added up. See experiments/text_encoder.py --validation.
TOTAL_VARIANCE = 16
_LEAST_VARIANCE = 0.01
_FINEST_STEPS = 128
_COUNT_WEIGHT = 0.3


@dataclass(frozen=True)
class Embedded:
    """A row's features are (vector − centre / STEPS) × scale. A blank's are 0."""

    name: str
    kind: str
    centre: list[int]
    scale: float

    @classmethod
    def fit(
        cls, name: str, rows: Table, index: ClientIndex, encoder: Encoder, sums: Sums, cost: float
    ) -> Embedded:
        """Each client weighs the same, however many rows it has."""
        codes, texts = _texts(rows, name)
        vectors = np.array(encoder.embed(texts), np.float64)
        is_text = vectors.any(axis=1) & np.array(list(map(bool, texts)))
        marked = np.column_stack([vectors, np.full(len(texts), _COUNT_WEIGHT)]) * is_text[:, None]
        parts, bound = index.shares(codes, len(texts)) @ marked, math.hypot(1, _COUNT_WEIGHT)
        totals, deviation = sums.total(TEXT_CENTRES.name, cost, parts, bound)
        clients = max(totals[-1] / _COUNT_WEIGHT, 3 * deviation / _COUNT_WEIGHT, 1e-9)
        mean = totals[:-1] / clients
        # James and Stein's shrinkage takes the noise's share out of the mean.
        noise = len(mean) * (deviation / clients) ** 2
        centre = _blurred(mean * max(1 - noise / max(mean @ mean, 1e-30), 0), clients)
        # The vectors have length 1.
        variance = 1 - 2 * (centre @ mean) + centre @ centre if noise == 0 else 1 - centre @ centre
        scale = float(f"{math.sqrt(TOTAL_VARIANCE / max(variance, _LEAST_VARIANCE)):.2g}")
        return cls(name, "text", (centre * STEPS).astype(int).tolist(), scale)

    @property
    def width(self) -> int:
        return len(self.centre)

    def encode(self, table: Table, encoder: Encoder) -> Lookup:
        """Returns the vectors as they are before they are centred and scaled."""
        codes, texts = _texts(table, self.name)
        centre = np.array(self.centre, np.float32) / STEPS
        vectors = np.empty((len(texts), self.width), np.float32)
        for row, text, vector in zip(vectors, texts, encoder.embed(texts), strict=True):
            row[:] = on_grid(vector) if text and vector.any() else centre
        return Lookup(codes, sparse.csr_matrix(vectors))


def _texts(table: Table, name: str) -> tuple[np.ndarray, list[str]]:
    codes, distinct = table.distinct(name)
    return codes, list(map(cells.as_text, distinct))


def _blurred(mean: np.ndarray, holders: float) -> np.ndarray:
    """Rounds to a step that is at least the most by which one client can move a coordinate."""
    if holders < FEW_CLIENTS + 0.5:
        return np.zeros_like(mean)
    steps = min(2 ** int(math.log2(holders / 2)), _FINEST_STEPS)
    return np.rint(mean * steps) / steps
