"""Federated learning with client-level differential privacy.

The public names are listed in `__init__.pyi`. Each is imported when it is first used, so
accounting never waits for TensorFlow.
"""

import lazy_loader

from tff_clientdp.runs.storage.pickles import register_old_modules

register_old_modules()

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
