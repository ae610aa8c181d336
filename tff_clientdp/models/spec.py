"""What a kind of model provides: its network, and a recipe for the settings that were left out.

A recipe may read the value of any setting, but never whether it was given. So giving the value
that a run would have chosen changes nothing. It reads only public and released values, and its
constants affect only accuracy.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tff_clientdp.backends.protocol import Network, image_shape
from tff_clientdp.data.population import FederatedData
from tff_clientdp.errors import InputError, check_count
from tff_clientdp.privacy.clipping import Clipping
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.user_code import from_file

# A client's step that suits these optimisers, whatever the model.
ADAPTIVE_RATES = {"adam": 0.001, "rmsprop": 0.001}
_NEEDS = "The {} model needs {}. For this data, use linear or mlp."


class Values(dict[str, Any]):
    """Settings by name. It starts with the given ones, and a name that it lacks reads as None."""

    def __missing__(self, name: str) -> None:
        return None

    def fill(self, **defaults: Any) -> None:
        for name, value in defaults.items():
            self.setdefault(name, value)

    def local_steps(self, examples: float) -> float:
        """Returns how many steps a client of this size takes in a round."""
        batches = math.ceil(min(examples, self["max_examples"] or examples) / self["batch_size"])
        return min(max(batches, 1) * (self["local_epochs"] or 1), self["max_steps"] or math.inf)

    def clip_length(self, rule: Clipping) -> float:
        """Returns the norm that a whole update is cut to, at least at first."""
        if "clip_norm" not in rule.fields or self["clip_norm"] is None:
            return float(np.linalg.norm(rule.first_clip_norm(2)))
        norms = self["clip_norm"]
        return float(np.linalg.norm(norms) if rule.is_constant else np.max(norms))


class Outlook(NamedTuple):
    """What is known before the plan is made.

    Attributes:
        signal: About the clients over z, for the z at which one release spends the whole budget.
    """

    clients: int
    signal: float
    rule: Clipping
    is_table: bool


class ModelSpec:
    """This base class stands for the user's own model, which has no recipe.

    Attributes:
        hidden: The usual widths, for a model that takes them.
        has_dense_head: Whether the last layer can start from the constant guess, and be calibrated.
        plain_client_rate: For a recipe that scales every update to the clip norm, so that no norm
            would differ from another, a step at which they do.
    """

    name = ""
    hidden: tuple[int, ...] | None = None
    has_dense_head = False
    plain_client_rate: float | None = None
    reads_images = reads_tables = reads_tokens = reads_windows = False

    def network(self, settings: Any, data: FederatedData) -> Network:
        """Takes filled settings."""
        given = settings.model
        function = from_file(given, "model", "function") if isinstance(given, str) else given
        return Network(function, is_built_in=False)

    def usual_clipping(self, is_table: bool) -> str:
        return "adaptive"

    def takes_every_client(self, is_table: bool) -> bool:
        """Whether all clients join every round by default, however many they are."""
        return False

    def fill_plan(self, values: Values, outlook: Outlook) -> None:
        """Fills in what the plan needs, such as the rounds and the cohort."""

    def fill_steps(
        self, values: Values, outlook: Outlook, data: FederatedData, plan: Callable[[], Plan]
    ) -> None:
        """Fills in how the clients and the server step. Making the plan takes a moment."""

    def check_widths(self, hidden: Sequence[int] | None) -> None:
        if hidden is not None and not self.hidden:
            raise InputError("hidden is for curves, mlp, rnn, transformer and scatter. Name one.")
        for width in hidden or ():
            check_count("hidden", width)

    def check_kind(self, is_table: bool, is_text: bool) -> None:
        """Refuses what shows before any privacy is spent on an encoding."""
        if self.name and self.reads_tokens != is_text:
            raise InputError(
                "The task next-token goes with --pretrained, ngram, rnn and transformer."
            )
        if self.reads_images if is_table else self.reads_tables:
            raise InputError(_NEEDS.format(self.name, "images" if is_table else "a table"))

    def check(self, data: FederatedData) -> None:
        """Refuses data that the network can't read."""
        if not self.name:
            return
        self.check_kind(bool(data.encoding), bool(data.vocabulary))
        if data.features.dtype != "float32" or isinstance(data.outputs, dict):
            raise InputError(
                "Several inputs or outputs, text, and integers beyond float32 need a model of your "
                "own. from_table encodes text for the built-in models."
            )
        if self.reads_windows != ("characters" in data.array_columns.values()):
            raise InputError(
                "LEAF's windows of text go with the model next-character, or your own."
            )
        if self.reads_images and not image_shape(data.features.shape[1:]):
            raise InputError(_NEEDS.format(self.name, "images"))


def rounded(value: float) -> float:
    """Three digits hide the last bits, which differ by machine."""
    return float(f"{value:.3g}")
