"""All that needs TensorFlow Federated: the factory, the learning process and the TFF engine."""

import warnings

from tff_clientdp.runtime import require_tff

require_tff()
# One of TFF's own requirements imports it, and our users can do nothing about that.
warnings.filterwarnings("ignore", "pkg_resources is deprecated")
