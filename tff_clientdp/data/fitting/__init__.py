"""Learns how to encode the clients' records, from what is declared and from sums alone.

The same code reads public test data exactly, and protected clients through noise.
"""
