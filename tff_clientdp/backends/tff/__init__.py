"""All that needs TensorFlow Federated: the factory, the learning process and the TFF engine."""

from tff_clientdp.runtime import require_tff

require_tff()
