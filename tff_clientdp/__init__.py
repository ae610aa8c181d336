"""Federated learning with client-level differential privacy.

The public names are listed in `__init__.pyi`. Each is imported when it is first used, so
accounting never waits for TensorFlow.
"""

import os as _os
import platform as _platform
import sys as _sys

import lazy_loader

from tff_clientdp.runs.storage.pickles import register_old_modules

register_old_modules()

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# TensorFlow reads this as it is imported. Without AVX-512 it would leave oneDNN off, and
# convolutions would be three times as slow.
if "tensorflow" not in _sys.modules and _platform.machine() in ("x86_64", "AMD64"):
    _os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
