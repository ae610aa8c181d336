"""All of the TensorFlow: the round, its mechanism, objectives, models and the two engines."""

from tff_clientdp.learning.runtime import import_tensorflow

import_tensorflow()
