"""Runs that leave no client unprotected: the encoding, the tuning and the scores share one ε."""
