"""A run on disk: its folder, its checkpoint, what may be shared, and older formats."""
