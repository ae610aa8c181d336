"""How good a released model is on the unprotected test data. None of it costs privacy."""
