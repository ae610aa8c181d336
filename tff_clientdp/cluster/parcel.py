"""Carries a value to a node, with the user's code that it needs."""

from __future__ import annotations

import io
import pickle
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any

from tff_clientdp.cluster.sources import Sources
from tff_clientdp.errors import InputError


@dataclass(frozen=True)
class Parcel:
    sources: Sources
    pickled: bytes

    @classmethod
    def of(cls, value: Any, *files: str) -> Parcel:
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
