"""Attacks that test a claimed ε."""
