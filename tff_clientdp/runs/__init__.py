"""One run: its settings, the training loop and its folder on disk."""
