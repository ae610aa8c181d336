"""One round: the mechanism, the TFF factory and process, models and engines."""

from tff_clientdp.learning.runtime import import_tensorflow

# Other packages take TensorFlow from here, so that it always starts quietly.
tf = import_tensorflow()
