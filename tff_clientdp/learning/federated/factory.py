"""Keeps the first release's pickled TFF states opening."""

from tff_clientdp.learning.tff.states import FactoryState

__all__ = ["FactoryState"]
