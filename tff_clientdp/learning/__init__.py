"""One round: the mechanism, the TFF factory and process, models and engines."""
