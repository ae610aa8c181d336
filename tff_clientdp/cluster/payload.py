"""Carries a value to a node, with the user's own Python files that it needs."""

from __future__ import annotations

import ast
import importlib.util
import io
import linecache
import pickle
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from tff_clientdp.errors import InputError


@dataclass
class Sources:
    """Installed packages stay behind, and so does any file that isn't Python.

    Attributes:
        texts: The files' text, by their paths on the driver.
        modules: The path of each module's file, or of its folder if it is a namespace package.
    """

    texts: dict[str, str] = field(default_factory=dict)
    modules: dict[str, str] = field(default_factory=dict)

    def add_file(self, path: str, package: str = "") -> None:
        """Adds a file or a notebook's cell, and whatever it imports, even inside a function."""
        if path in self.texts or _is_installed(path):
            return
        linecache.checkcache(path)
        text = "".join(linecache.getlines(path))
        if text or Path(path).is_file():
            self.texts[path] = text
        for name in _imports(text, package):
            self.add_module(name, beside=Path(path).parent)

    def add_module(self, name: str, beside: Path | None = None) -> None:
        if name in self.modules or name.split(".")[0] in ("", "__main__", "tff_clientdp"):
            return
        if parent := name.rpartition(".")[0]:
            self.add_module(parent, beside)
            if parent not in self.modules:
                return
            beside = _folder_of(self.modules[parent])
        path = _locate(name, beside)
        if path and not _is_installed(path):
            self.modules[name] = path
            if path.endswith(".py"):
                self.add_file(path, name if _folder_of(path) else parent)

    def install(self) -> None:
        """Has this process import these modules, in preference to any copy on its own disk."""
        for path, text in self.texts.items():
            # Autograph reads a function's source in order to convert its `if` and `for`.
            linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if (path := self.modules.get(name)) is None:
            return None
        if path in self.texts:
            loader = _TextLoader(name, path, self.texts[path])
            return importlib.util.spec_from_file_location(name, path, loader=loader)
        spec = ModuleSpec(name, None)
        spec.submodule_search_locations = [path]
        return spec


class _TextLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, text: str) -> None:
        super().__init__(name, path)
        self._text = text

    def get_code(self, fullname: str) -> Any:
        return compile(self._text, self.path, "exec", dont_inherit=True)


def _imports(text: str, package: str) -> Iterator[str]:
    try:
        nodes = ast.walk(ast.parse(text))
    except (SyntaxError, ValueError):
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package.rsplit(".", node.level - 1)[0] if node.level else ""
            module = ".".join(filter(None, [above, node.module]))
            yield from (f"{module}.{each.name}" for each in node.names)


def _locate(name: str, folder: Path | None) -> str | None:
    """Finds a module without importing it. A file may put its own `folder` on the path."""
    if name in sys.modules or "." not in name:
        try:
            spec = importlib.util.find_spec(name)
        except ValueError:
            return None
        if spec and spec.origin:
            return spec.origin if spec.origin.endswith(".py") else None
        if spec:
            return next(iter(spec.submodule_search_locations or ()), None)
    if folder is None:
        return None
    stem = folder.absolute() / name.rpartition(".")[2]
    files = filter(Path.is_file, [stem / "__init__.py", stem.with_suffix(".py")])
    return next(map(str, files), str(stem) if stem.is_dir() else None)


def _folder_of(path: str) -> Path | None:
    """Returns a package's folder, or None for a plain module."""
    if Path(path).name == "__init__.py":
        return Path(path).parent
    return None if path.endswith(".py") else Path(path)


def _is_installed(path: str) -> bool:
    homes = (Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1])
    is_in_site = not {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)
    return is_in_site or any(map(Path(path).is_relative_to, homes))


@dataclass(frozen=True)
class Payload:
    sources: Sources
    pickled: bytes

    @classmethod
    def of(cls, value: Any, *files: str) -> Payload:
        """`files` are those that the node will run, whose imports must come too."""
        from ray import cloudpickle

        sources = Sources()
        for path in files:
            sources.add_file(path)

        class Pickler(cloudpickle.Pickler):
            def reducer_override(self, part: Any) -> Any:
                if isinstance(part, CodeType):
                    sources.add_file(part.co_filename)
                elif isinstance(part, ModuleType):
                    sources.add_module(part.__name__)
                elif isinstance(part, FunctionType | type):
                    sources.add_module(part.__module__ or "")
                return super().reducer_override(part)

        try:
            Pickler(pickled := io.BytesIO()).dump(value)
        except (pickle.PicklingError, TypeError, ValueError, RuntimeError) as error:
            raise InputError(
                f"The model or clipping rule can't be sent to Ray's workers: {error}. Make that "
                "object inside the function that uses it."
            ) from error
        return cls(sources, pickled.getvalue())

    def open(self) -> Any:
        self.sources.install()
        try:
            return pickle.loads(self.pickled)
        except (ImportError, OSError) as error:
            raise InputError(
                f"A Ray node can't load the model or clipping rule: {error}. Only your own Python "
                "files are sent, so put the packages and other files that they use on every node."
            ) from error
