"""Brings what an earlier release stored up to today's formats. Only a stored run reaches this."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from tff_clientdp.backends.protocol import Network, image_input
from tff_clientdp.data.population import FederatedData
from tff_clientdp.data.records import STAND_INS
from tff_clientdp.errors import InputError
from tff_clientdp.evaluation.scores import SCORES
from tff_clientdp.jsonable import as_json
from tff_clientdp.models.scatter import COARSE_FEATURES, FINE_FEATURES
from tff_clientdp.privacy.mechanisms import CHOICES, parts_of
from tff_clientdp.privacy.participation import participation_named
from tff_clientdp.privacy.plan import EVERYONE, HELD_OUT, Allowance, Plan
from tff_clientdp.privacy.sums import CALIBRATION
from tff_clientdp.runs.settings import Settings, declared
from tff_clientdp.runtime import Shape, tf
from tff_clientdp.tables.encoding import Encoding
from tff_clientdp.tables.table import Table

_LATER_SETTINGS = ("class_weight", "pretrained", "lora_rank")
_HISTORY_1 = (
    *("clip_norm", "signal_to_noise", "accuracy", "rmse", "not_private_cohort_size"),
    *("not_private_norm_quantile", "not_private_between_client_variance"),
    "not_private_update_scale",
)
# Format 3 spent this share of the scores' cost on the rounds before the last.
_FOR_CURVE = 0.2


def migrate(version: int, fields: dict[str, Any]) -> dict[str, Any]:
    """Takes and returns the fields of a `Checkpoint`, as JSON values and arrays."""
    if version < 4:
        cohorts, noise = map(tuple, fields["state"].pop("schedules").tolist())
        fields |= {"clients_per_round": cohorts, "noise_multipliers": noise}
    if version == 1:
        fields = _from_format_1(fields)
    # A setting that is newer than the run has the value that changes nothing.
    defaults = {name: each.default for name, each in declared(Settings).items()}
    fields |= {"settings": defaults | fields["settings"]}
    if (is_coarse := fields["settings"].pop("coarse_features", None)) is not None:
        widths = {"hidden": [COARSE_FEATURES if is_coarse else FINE_FEATURES]}
        fields["settings"] |= widths if fields["settings"]["model"] == "scatter" else {}
    return _from_format_3(fields) if version < 4 else fields


def plan_spent(summary: Mapping[str, Any]) -> Plan:
    """Returns what a run has spent. One that diverged pays for its whole plan."""
    if "plan" not in summary:
        return plan_of_summary(summary)
    plan = Plan.from_json(summary["plan"])
    is_whole = summary["diverged"] or plan.is_more_than_training
    return plan if is_whole else plan.first(summary["rounds"])


def plan_of_summary(summary: Mapping[str, Any]) -> Plan:
    """Returns what a run has spent, from a summary that doesn't hold its plan."""
    settings, clients, done = summary["settings"], summary["clients"], summary["rounds"]
    if "training_epsilon" in summary:
        # A total of more than training can't be rebuilt, so it counts as one release.
        total = Allowance("all", EVERYONE, epsilon=summary["epsilon"])
        return Plan(clients, (), (), summary["delta"], allowances=(total,))
    noises, cohorts = (
        np.resize(values, done).tolist()
        for values in (summary["noise_multiplier"], summary["clients_per_round"])
    )
    if summary.get("diverged"):
        # Where it stopped depends on the clients, so it pays for the rest of its plan too.
        rest = summary["planned_rounds"] - done
        rates = _listed(settings.get("sampling_rate"))
        largest = max([*cohorts, *_listed(settings.get("clients_per_round"))])
        noises += [min([*noises, *_listed(settings.get("noise_multiplier"))])] * rest
        kind = participation_named(summary["sampling"])
        cohorts += [max([largest, *(kind.cohort_at(rate, clients) for rate in rates)])] * rest
    return _plan(
        settings | {"sampling": summary["sampling"]}, clients, cohorts, noises, summary["delta"]
    )


def fingerprint_of_format_3(data: FederatedData) -> str:
    """That format hashed blank rows as the test data of a run that protects everyone."""
    assert data.encoding is not None
    encoding = Encoding.from_json(data.encoding)
    blanks = pd.DataFrame("", range(STAND_INS), [column.name for column in encoding.columns])
    with warnings.catch_warnings(action="ignore"):
        features = encoding.encode(Table(data.name, blanks))
    labels = np.zeros(STAND_INS, data.labels.dtype)
    return replace(data, test_features=features, test_labels=labels).fingerprint()


def _plan(settings: dict[str, Any], clients: int, cohorts: Any, noises: Any, delta: float) -> Plan:
    parts = parts_of(settings["sampling"], {name: settings.get(name) for name in CHOICES})
    plan = Plan(
        clients,
        tuple(cohorts),
        tuple(noises),
        delta,
        parts.participation.arranged(parts.choices, max(cohorts, default=1) / clients),
        accountant=settings.get("accountant", "pld"),
    )
    if settings.get("clipping") == "none":
        return plan
    if not parts.noise.is_fitted:
        raise InputError("The run lacks the parameters of its correlated noise.")
    return replace(plan, noise=parts.noise)


def _listed(setting: Any) -> list[float]:
    """Returns a schedule's values. One value for all rounds is in the summary already."""
    return setting if isinstance(setting, list) else []


def _from_format_3(old: dict[str, Any]) -> dict[str, Any]:
    new, settings, state = dict(old), old["settings"], old["state"]
    schedules = (new.pop(name) for name in ("clients", "clients_per_round", "noise_multipliers"))
    plan = _plan(settings, *schedules, settings["delta"])  # type: ignore[call-arg]
    state["average"] = state.pop("course/average")
    # A run that had started again, slower, keeps that pace.
    settings["server_learning_rate"] *= float(state.pop("course/pace"))
    del state["course/restarted_at"]
    statistics = final = None
    if books := new.pop("books", None):
        plan, statistics, final = _from_ledger(books, plan, settings["eval_every"])
    # It didn't record which rounds had reached an untrusted server, so any may have.
    sent = plan.rounds if plan.noise.by_clients else 0
    added = {"plan": plan.to_json(), "statistics": statistics, "final": final, "rounds_sent": sent}
    return new | added


def _from_ledger(books: dict[str, Any], plan: Plan, eval_every: int) -> tuple[Plan, Any, Any]:
    ledger, asked, rounds = books["ledger"], books["asked"], plan.rounds
    costs = {entry["release"]: entry["cost"] for entry in ledger["entries"]}
    del costs["training"]
    scores, calibration = costs.pop("the scores and curves"), costs.pop(CALIBRATION.name, 0)
    shared = [Allowance(name, EVERYONE, cost, is_shared=True) for name, cost in costs.items()]
    earlier = _FOR_CURVE * scores * (rounds > eval_every)
    own = [
        Allowance(CALIBRATION.name, EVERYONE, calibration, after_round=rounds),
        Allowance("the scores of earlier rounds", HELD_OUT, earlier),
        Allowance(SCORES, HELD_OUT, scores - earlier, after_round=rounds),
    ]
    # Today, a column that is only named as numeric has no declared kind.
    for name in set(asked["numeric"]) - asked["declared"]["scales"].keys():
        if asked["declared"]["kinds"].get(name) == "number":
            del asked["declared"]["kinds"][name]
    budget = {name: ledger[name] for name in ("epsilon", "delta")}
    statistics = {
        "terms": budget | {"accountant": "pld", "population": None, "is_gaussian": True},
        "clients": plan.clients,
        "allowances": as_json(shared),
        "names_delta": ledger["delta"] / 10,
        "salt": books["salt"],
        "asked": asked,
        "fitted": {"encoding": books["encoding"], "labels": books["labels"]},
        "baseline": books["baseline"],
        "survey": None,
    }
    plan = replace(
        plan,
        allowances=(*shared, *(each for each in own if each.cost)),
        names_delta=statistics["names_delta"],
        budget=ledger["epsilon"],
        is_counted=True,
    )
    final = {"rounds": rounds, "calibration": books["tuned"], "scores": books["scores"]}
    return plan, statistics, final if books["scores"] else None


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


def stored_network(model: dict[str, Any], name: object) -> Network | None:
    """Returns the network of a stored run whose built-in model has changed since."""
    is_plain_cnn = name == "cnn" and "Standardised()" not in model["layers"]
    return Network(_plain_cnn) if is_plain_cnn else None


def _plain_cnn(input_shape: Shape, outputs: int) -> tf.keras.Model:
    layers = tf.keras.layers
    return tf.keras.Sequential(
        [
            *image_input(input_shape),
            layers.Conv2D(16, 5, strides=2, padding="same", activation="relu"),
            layers.MaxPooling2D(padding="same"),
            layers.Conv2D(32, 3, padding="same", activation="relu"),
            layers.MaxPooling2D(padding="same"),
            layers.Flatten(),
            layers.Dense(32, activation="relu"),
            layers.Dense(outputs),
        ]
    )


def with_linear_default(settings: Settings) -> Settings:
    """Before there were curves, that was a table's default."""
    return replace(settings, model="linear") if settings.model == "auto" else settings


def as_first_hashed(asked: dict[str, Any]) -> dict[str, Any]:
    """A search stores a hash of its settings, in the spelling of the first release to do so."""
    kept = {k: v for k, v in asked.items() if v is not None or k not in _LATER_SETTINGS}
    return kept | ({"model": "linear"} if asked["model"] == "auto" else {})
