"""The order of a round's steps, for the TFF factory and the fast engine alike."""

from collections.abc import Callable
from typing import Any, Protocol

from tff_clientdp.learning.mechanism import Mechanism


class Placement(Protocol):
    """Where one round's clients and server compute. Each method returns values at the server."""

    def norms(self) -> Any:
        """Returns the norm of each client's update."""

    def sums(self, state: Any) -> Any:
        """Returns the `Sums` of what `Mechanism.weigh` makes of each client's update."""

    def draws(self, state: Any) -> Any:
        """Returns a fresh draw for each value of the sums, or zeros if clients added theirs."""

    def at_server(self, function: Callable[..., Any], *values: Any) -> Any: ...


def run_round(mechanism: Mechanism, placement: Placement, state: Any) -> Any:
    """Returns the mechanism's next state, and the round's `Release`."""
    if mechanism.clipping.reads_norms:
        state = placement.at_server(mechanism.read_norms, state, placement.norms())
    sums = placement.sums(state)
    return placement.at_server(mechanism.release, state, sums, placement.draws(state))
