"""Finds a pretrained model's files, in a folder or on Hugging Face, and pins them by their hash.

Only JSON, ONNX and safetensors are fetched or read. All are data, so no downloaded code is run.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from tff_clientdp.errors import InputError
from tff_clientdp.runtime import require_torch

GRAPH, TOKENIZER, CONFIG = "onnx/model.onnx", "tokenizer.json", "config.json"
_SAFETENSORS = ("model.safetensors", "model.safetensors.index.json", "model-*.safetensors")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Role(NamedTuple):
    """What a model is wanted for.

    Attributes:
        needed: The file that it must have beside its weights. It may have the `optional` ones.
        takes_onnx: Whether its weights may be a graph, which is then preferred.
    """

    title: str
    option: str
    example: str
    needed: str
    optional: tuple[str, ...] = ()
    takes_onnx: bool = True

    @property
    def flag(self) -> str:
        return f"--{self.option.replace('_', '-')} ({self.option}=)"

    @property
    def remedy(self) -> str:
        weights = "model.onnx or model.safetensors" if self.takes_onnx else "model.safetensors"
        return (
            f"Give {self.flag} a Hugging Face name such as {self.example}, or a folder that holds "
            f"{self.needed} and {weights}."
        )

    @property
    def remedy_for_stored(self) -> str:
        return (
            "Give a folder with the files that the model was trained with, as predict's "
            f"--{self.option.replace('_', '-')} (load_model's {self.option}=)."
        )


@dataclass(frozen=True)
class Pin:
    """Which model a run needs, as JSON values.

    Attributes:
        sha256: That of its `files`, which are all that is ever read of it.
        name: Its name on Hugging Face, if it came from there.
        folder: Otherwise its path, which is not for sharing.
        commit: That of its repository on Hugging Face.
    """

    sha256: str
    name: str | None = None
    folder: str | None = None
    commit: str | None = None
    files: Sequence[str] = (GRAPH, TOKENIZER)

    @classmethod
    def find(cls, source: str | Path, role: Role) -> Pin:
        pin = cls("", *_locate(source, role))
        with _refusing(pin, role, role.remedy):
            root = _fetched(pin, [role.needed, *role.optional, *[GRAPH] * role.takes_onnx])
            pin = replace(pin, commit=root.name if pin.name else None)
            weights = [GRAPH]
            if not (role.takes_onnx and _path(root, GRAPH).is_file()):
                if pin.name:
                    require_torch(f"The {role.title} {pin.name}, which has no ONNX file,")
                root = _fetched(pin, [CONFIG, *_SAFETENSORS])
                found = sorted(path.name for each in _SAFETENSORS for path in root.glob(each))
                weights = [*(found or _SAFETENSORS[:1]), CONFIG]
            files = [*weights, role.needed, *(n for n in role.optional if (root / n).is_file())]
            return replace(pin, sha256=_digest(root, files), files=files)

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"files": list(self.files)}

    def at(self, source: str | Path, role: Role) -> Pin:
        """Returns the same model, to be looked for in another place."""
        return Pin(self.sha256, *_locate(source, role), files=self.files)

    def paths(self, role: Role) -> dict[str, Path]:
        """Returns the files by name, once their hash has been checked."""
        if not (self.name or self.folder):
            raise InputError(
                f"This model's {role.title} came from a folder, whose path is not shared. "
                + role.remedy_for_stored
            )
        allowed = {GRAPH, CONFIG, role.needed, *role.optional}
        with _refusing(self, role, role.remedy_for_stored):
            for name in set(self.files) - allowed:
                if not re.fullmatch(r"model[-\w]*\.safetensors(\.index\.json)?", name):
                    raise ValueError(f"{name!r} is no file of such a model")
            for root in self._roots():
                paths = {name: _path(root, name) for name in self.files}
                is_cached = self.name and not all(map(Path.is_file, paths.values()))
                if not is_cached and _digest(root, self.files) == self.sha256:
                    return paths
        raise InputError(
            f"{self.name or self.folder} is not this model's {role.title}: the hash of its files "
            f"differs. {role.remedy_for_stored}"
        )

    def _roots(self) -> Iterator[Path]:
        """Any commit in the hub's cache may have the files, and then no network is needed."""
        if self.name:
            cache = Path(_hub().constants.HF_HUB_CACHE, f"models--{self.name.replace('/', '--')}")
            yield from sorted(cache.glob("snapshots/*"), key=lambda each: each.name != self.commit)
        yield _fetched(self, self.files)


def settings_in(paths: dict[str, Path], name: str) -> Any:
    """Returns one of a model's JSON files, or nothing if it has no such file."""
    try:
        return json.loads(paths[name].read_bytes()) if name in paths else {}
    except ValueError as error:
        raise InputError(f"The pretrained model's {name} is not JSON: {error}") from None


def load_transformer(paths: dict[str, Path], kind: str) -> tuple[Any, set[str]]:
    """Returns a float32 model of this class of `transformers`, and the weights that it lacked."""
    require_torch("A model without an ONNX file")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if "quantization_config" in settings_in(paths, CONFIG):
        raise InputError("The pretrained model is quantised. Give one with plain weights.")
    # In a folder of their own, no file that isn't pinned can be read.
    with tempfile.TemporaryDirectory() as folder:
        for name in (each for each in paths if each == CONFIG or "safetensors" in each):
            Path(folder, name).symlink_to(paths[name].resolve())
        try:
            model, found = getattr(transformers, kind).from_pretrained(
                folder,
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=False,
                # Any other kind may name a kernel to download.
                attn_implementation="eager",
                output_loading_info=True,
            )
        except Exception as error:  # The library's errors have no common base.
            cause = str(error).replace(folder, "the model").partition("\n")[0]
            raise InputError(
                f"The pretrained model can't be loaded without running code of its own, or is "
                f"damaged: {cause}"
            ) from error
    return model.eval().requires_grad_(False), set(found["missing_keys"])


def _locate(source: str | Path, role: Role) -> tuple[str | None, str | None]:
    """Returns a name on Hugging Face, or else a folder."""
    if isinstance(source, str | Path) and source and os.path.isdir(os.path.expanduser(source)):
        return None, str(Path(source).expanduser().resolve())
    if isinstance(source, str) and _HUB_NAME.fullmatch(source):
        return source, None
    raise InputError(
        f"The {role.title} {str(source)!r} is no folder and no model name. {role.remedy}"
    )


def _hub() -> Any:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    import huggingface_hub

    return huggingface_hub


def _fetched(pin: Pin, patterns: Iterable[str]) -> Path:
    """Returns a folder with those of the files that the model has. The hub's names the commit."""
    if pin.folder:
        return Path(pin.folder)
    return Path(_hub().snapshot_download(pin.name, revision=pin.commit, allow_patterns=[*patterns]))


def _path(root: Path, name: str) -> Path:
    """A folder may have its graph at the top."""
    is_at_top = name == GRAPH and not (root / name).is_file()
    return root / "model.onnx" if is_at_top else root / name


def _digest(root: Path, names: Iterable[str]) -> str:
    paths = [_path(root, name) for name in names]
    digests = (_of_file(path, path.stat().st_ctime_ns, path.stat().st_size) for path in paths)
    return hashlib.sha256(b"".join(digests)).hexdigest()


@functools.lru_cache(64)
def _of_file(path: Path, *changes: int) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


@contextlib.contextmanager
def _refusing(pin: Pin, role: Role, remedy: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # The hub's errors change with its HTTP library.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"Couldn't get the {role.title} {pin.folder or pin.name}: {cause}\n{remedy}"
        ) from error
