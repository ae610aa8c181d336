"""Lets the TFF states that users pickled under earlier releases find their classes."""

import importlib
import sys
from types import ModuleType
from typing import Any

_OLD_MODULES = {
    "learning": "federated.factory tff.factory tff.states mechanism noising.correlated "
    "noising.local noising.secure",
    "privacy.clipping": "adaptive custom fixed median per_layer rule scheduled unclipped",
    "privacy.noise": "banded blt distributed independent local",
}
_MECHANISMS = "banded blt correlated distributed gaussian local".split()  # noqa: SIM905
_HOMES = ["privacy.clipping", *(f"privacy.mechanisms.{name}" for name in _MECHANISMS)]


class _Moved(ModuleType):
    def __getattr__(self, name: str) -> Any:
        is_state = name in ("FactoryState", "Rules", "_restored")
        for home in () if name[:2] == "__" else ["backends.tff.states"] if is_state else _HOMES:
            if found := vars(importlib.import_module(f"tff_clientdp.{home}")).get(name):
                return found
        raise AttributeError(name)


def register_old_modules() -> None:
    for package, modules in _OLD_MODULES.items():
        for name in (f"tff_clientdp.{package}.{each}" for each in modules.split()):
            sys.modules[name] = _Moved(name)
