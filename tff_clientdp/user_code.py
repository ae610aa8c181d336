"""Finds a function or a class of the user's, given as FILE.py:NAME."""

import runpy
from pathlib import Path
from typing import Any

from tff_clientdp.errors import InputError


def from_file(reference: str, role: str, kind: str) -> Any:
    """Runs the file. `role` and `kind` are what messages call it and the thing in it."""
    path, _, name = reference.rpartition(":")
    if not Path(path).is_file():
        raise InputError(f"The {role} file {path} doesn't exist.")
    module = Path(path).stem
    try:
        namespace = runpy.run_path(path, run_name=module)
    except Exception as error:
        raise InputError(f"The {role} file {path} failed to run: {error!r}") from error
    if not callable(namespace.get(name)):
        own = [
            key for key, value in namespace.items() if getattr(value, "__module__", "") == module
        ]
        raise InputError(f"{path} has no {kind} {name!r}. It has: {', '.join(own)}.")
    return namespace[name]
