"""Clients' updates from PyTorch. The losses, the clipping and the noise are those of any run."""
