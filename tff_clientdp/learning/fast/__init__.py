"""The fast engine: whole cohorts trained inside TensorFlow graphs, without TFF."""
