"""Brings a checkpoint of any earlier format up to today's."""

from typing import Any

from tff_clientdp.runs.declaration import declared
from tff_clientdp.runs.settings import Settings

_HISTORY_1 = (
    *("clip_norm", "signal_to_noise", "accuracy", "rmse", "not_private_cohort_size"),
    *("not_private_norm_quantile", "not_private_between_client_variance"),
    "not_private_update_scale",
)


def migrate(version: int, fields: dict[str, Any]) -> dict[str, Any]:
    """Takes and returns the fields of a `Checkpoint`, those of its header among them."""
    if version == 1:
        fields = _from_format_1(fields)
    # A setting that is newer than the run has the value that changes nothing.
    defaults = {name: each.default for name, each in declared(Settings).items()}
    return fields | {"settings": defaults | fields["settings"]}


def _from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    arrays = old["state"]
    kept = ("asked", "clients", "clients_per_round", "noise_multipliers", "data")
    return {name: old[name] for name in kept} | {
        "settings": old["values"],
        "fitted": None,
        "model": {"layers": old["architecture"]},
        "frozen_file": None,
        "frozen": tuple(value for name, value in arrays.items() if name.startswith("frozen_")),
        "state": {
            "server/weights": arrays["weights"],
            **{f"server/optimizer/{n}": arrays[n] for n in ("steps", "velocity", "squares")},
            "server/mechanism/rounds_done": old["rounds_done"],
            "server/mechanism/clip_norm": arrays["clip_norm"],
            "course/average": arrays["average"],
            "course/restarted_at": 0,
            "course/pace": 1.0,
            **{f"history/{name}": arrays["history"][:, n] for n, name in enumerate(_HISTORY_1)},
        },
    }
