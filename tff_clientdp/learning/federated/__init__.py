"""Where TFF states that were pickled under version 0.1.0 look for their class."""
