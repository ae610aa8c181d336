"""Pretrained models: how their files are found and pinned, and how a frozen one encodes a cell."""
