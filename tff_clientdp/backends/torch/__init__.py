"""Clients' updates from PyTorch. The losses, the clipping and the noise are those of any run."""

from tff_clientdp.runtime import import_tensorflow

import_tensorflow()
