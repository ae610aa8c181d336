"""Who holds which examples: sources and partitions. No TensorFlow."""
