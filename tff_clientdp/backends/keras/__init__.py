"""The Keras backend: it checks a model, and trains and scores it in TensorFlow graphs."""

from tff_clientdp.runtime import import_tensorflow

import_tensorflow()
