"""A frozen encoder, in ONNX or in PyTorch, with its own preprocessing and pooling.

A cell goes through alone, unpadded and on one thread, so no other can move its rounding.
"""

from __future__ import annotations

import inspect
import io
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from tff_clientdp.errors import InputError, is_out_of_memory
from tff_clientdp.tables.photos import Preprocessing
from tff_clientdp.tables.pretrained.pins import (
    GRAPH,
    TOKENIZER,
    Role,
    load_transformer,
    settings_in,
)

_POOLING, _MODULES, _LENGTHS = "1_Pooling/config.json", "modules.json", "sentence_bert_config.json"
TEXT = Role(
    "text encoder",
    "text_encoder",
    "Xenova/all-MiniLM-L6-v2",
    TOKENIZER,
    (_POOLING, _MODULES, _LENGTHS),
)
IMAGE = Role("image encoder", "image_encoder", "facebook/dinov2-small", "preprocessor_config.json")
_USUAL_TOKENS, _MAX_TOKENS = 256, 512
# A tokenizer reads all of a text before it cuts it.
_CHARACTERS_A_TOKEN = 40
_POOLINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "cls_token": lambda states: states[0],
    "max_tokens": lambda states: states.max(axis=0),
    "mean_tokens": lambda states: states.mean(axis=0),
    "mean_sqrt_len_tokens": lambda states: states.sum(axis=0) / np.sqrt(len(states)),
    "lasttoken": lambda states: states[-1],
}

# It takes a batch of one by the inputs' names, and returns the outputs by theirs.
Forward = Callable[[dict[str, np.ndarray]], dict[str, np.ndarray]]


class Network:
    """Turns a cell's bytes into a vector of length 1, or into zeros if it makes nothing of them."""

    role: Role

    def __init__(self, paths: dict[str, Path], samples: tuple[bytes, bytes]) -> None:
        try:
            self._forward = _onnx(paths[GRAPH]) if GRAPH in paths else _torch(paths)
            self._prepare(paths)
            first, other, again = map(self._pooled, (*samples, samples[0]))
        except InputError:
            raise
        except Exception as error:  # None of the libraries' errors has a narrower base.
            raise InputError(
                f"The {self.role.title} can't be run: {error}\n{self.role.remedy}"
            ) from error
        is_vector = first.shape == other.shape == (first.size,) and np.isfinite(first).all()
        if not (is_vector and first.any() and np.array_equal(first, again)):
            raise InputError(f"The {self.role.title} gives no fixed vector. {self.role.remedy}")
        self._nothing = np.zeros(len(first), np.float32)

    def __call__(self, content: bytes) -> np.ndarray:
        try:
            with np.errstate(all="ignore"):
                vector = self._pooled(content).astype(float) if content else self._nothing
                length = np.sqrt(np.square(vector).sum())
        except Exception as error:  # No one record may stop a run.
            if is_out_of_memory(error):
                raise MemoryError from error
            return self._nothing
        return (vector / length).astype(np.float32) if 0 < length < np.inf else self._nothing

    def _prepare(self, paths: dict[str, Path]) -> None:
        raise NotImplementedError

    def _pooled(self, content: bytes) -> np.ndarray:
        raise NotImplementedError


class TextNetwork(Network):
    """Without the files of `sentence-transformers`, it takes the mean over the tokens."""

    role = TEXT

    def __init__(self, paths: dict[str, Path]) -> None:
        super().__init__(paths, (b"a short text", b"another"))

    def _prepare(self, paths: dict[str, Path]) -> None:
        import tokenizers

        self._tokenizer = tokenizers.Tokenizer.from_buffer(paths[TOKENIZER].read_bytes())
        usual = min(
            (self._tokenizer.truncation or {}).get("max_length", _USUAL_TOKENS), _USUAL_TOKENS
        )
        own = settings_in(paths, _LENGTHS)
        self._tokenizer.enable_truncation(
            most := min(own.get("max_seq_length") or usual, _MAX_TOKENS)
        )
        self._tokenizer.no_padding()
        self._characters = _CHARACTERS_A_TOKEN * max(most, _USUAL_TOKENS)
        self._lowers = own.get("do_lower_case")
        pooling = settings_in(paths, _POOLING) or {"pooling_mode": "mean"}
        modes = [
            key.removeprefix("pooling_mode_") for key, is_on in pooling.items() if is_on is True
        ]
        modes += [n for n in _POOLINGS if n.partition("_token")[0] == pooling.get("pooling_mode")]
        self._poolings = [pool for name, pool in _POOLINGS.items() if name in modes]
        kinds = {each["type"].rpartition(".")[2] for each in settings_in(paths, _MODULES)}
        self._has_more = bool(kinds - {"Transformer", "Pooling", "Normalize"}) or not self._poolings

    def _pooled(self, content: bytes) -> np.ndarray:
        text = content.decode()[: self._characters]
        if not (tokens := self._tokenizer.encode(text.lower() if self._lowers else text)).ids:
            return np.zeros(0)
        given = {
            "input_ids": tokens.ids,
            "attention_mask": tokens.attention_mask,
            "token_type_ids": tokens.type_ids,
        }
        outputs = self._forward({name: np.array([ids]) for name, ids in given.items()})
        if "sentence_embedding" in outputs:
            return outputs["sentence_embedding"]
        if self._has_more:
            raise InputError(
                "The text encoder has layers, or a pooling, beyond its transformer's. Export it "
                "whole to ONNX, with the output sentence_embedding."
            )
        states = next(iter(outputs.values())).astype(float)
        return states if states.ndim == 1 else np.concatenate([f(states) for f in self._poolings])


class ImageNetwork(Network):
    """It takes the model's own pooled output, or else its first token, or its mean over places."""

    role = IMAGE

    def __init__(self, paths: dict[str, Path]) -> None:
        super().__init__(paths, (_sample(Image.linear_gradient), _sample(Image.radial_gradient)))

    def _prepare(self, paths: dict[str, Path]) -> None:
        self._preprocessing = Preprocessing.of(settings_in(paths, IMAGE.needed))

    def _pooled(self, content: bytes) -> np.ndarray:
        if (pixels := self._preprocessing(content)) is None:
            return np.zeros(0)
        outputs = self._forward(
            {"pixel_values": np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])}
        )
        for name in (each for each in ("image_embeds", "pooler_output") if each in outputs):
            return outputs[name].ravel()
        states = next(iter(outputs.values()))
        return states[0] if states.ndim == 2 else states.reshape(len(states), -1).mean(axis=1)


def _sample(gradient: Callable[[str], Image.Image]) -> bytes:
    gradient("L").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _onnx(graph: Path) -> Forward:
    # Unless told before its import, onnxruntime reports its use to its makers.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    # Weights in further files would escape the hash.
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", os.devnull
    )
    session = onnxruntime.InferenceSession(graph.read_bytes(), options, ["CPUExecutionProvider"])
    kinds = {each.name: "int32" in each.type for each in session.get_inputs()}
    names = [each.name for each in session.get_outputs()]

    def forward(given: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        if len(kinds) == len(given) == 1:
            given = dict(zip(kinds, given.values(), strict=True))
        inputs = {n: v.astype(np.int32) if kinds[n] else v for n, v in given.items() if n in kinds}
        return {name: each[0] for name, each in zip(names, session.run(names, inputs), strict=True)}

    return forward


def _torch(paths: dict[str, Path]) -> Forward:
    model, missing = load_transformer(paths, "AutoModel")
    if lacking := sorted(name for name in missing if "pooler" not in name):
        raise InputError(f"The encoder's weights lack {lacking[0]}, which would be random.")
    import torch

    def forward(given: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        # A model of both images and texts has a method for each.
        method = "get_image_features" if "pixel_values" in given else "get_text_features"
        call = getattr(model, method, model.forward)
        taken = inspect.signature(call).parameters
        with torch.inference_mode():
            outputs = call(**{n: torch.from_numpy(v) for n, v in given.items() if n in taken})
        # A pooler that the weights lack is random.
        names = ["last_hidden_state", *["pooler_output"] * (not missing)]
        return {name: outputs[name][0].numpy() for name in names if name in outputs}

    return forward
