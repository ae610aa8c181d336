"""Starts a run from a pretrained model, or from another run's encoding and weights.

Of a run it reads only the files that may be shared. The new model publishes the old one again, so
its ε counts every run that it descends from.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tff_clientdp.data.built_in import Loaded
from tff_clientdp.data.clients import DEALT
from tff_clientdp.data.population import FederatedData, Parent
from tff_clientdp.data.records import ProtectedData
from tff_clientdp.data.schemas import TextSchema
from tff_clientdp.data.text import LANGUAGE_MODEL, TOKEN_UNITS, PretrainedVocabulary
from tff_clientdp.errors import InputError
from tff_clientdp.models import MODELS
from tff_clientdp.privacy.accounting.spending import finite_or_none, spent_together
from tff_clientdp.privacy.plan import Plan
from tff_clientdp.privacy.secret import Secret
from tff_clientdp.runs.protection import protects_everyone
from tff_clientdp.runs.settings import Settings
from tff_clientdp.runs.storage.folder import has_model, weights_in
from tff_clientdp.runs.storage.migrations import plan_spent
from tff_clientdp.runs.storage.records import DESCRIPTION_FILE, read_json, read_run
from tff_clientdp.runtime import require_torch
from tff_clientdp.tables.pretrained.pins import Pin

_IF_PUBLIC = "If its data is public, say so with --public-start (public_start=True)."
_PUBLIC = "The run starts from another, whose data was declared public, and is outside ε."


def started_from(data: Loaded, folder: Path, is_public: bool, runs: Sequence[Settings]) -> Loaded:
    """Returns the data as the run in `folder` encodes it, with that run as its parent."""
    if not has_model(folder):
        raise InputError(f"{folder} holds no whole model to start from. Give a finished run.")
    summary: Any = read_run(folder).summary
    described, archive = read_json(folder / DESCRIPTION_FILE), weights_in(folder).read_bytes()
    model, hidden = (summary["settings"].get(name) for name in ("model", "hidden"))
    ancestors = [] if is_public else _ancestors(summary, archive, folder, protects_everyone(data))
    parent = Parent(model, hidden and tuple(hidden), archive, ancestors)
    for settings in runs:
        _check_network(settings, parent, folder)
    if any(name.startswith("Withheld ") for name in described["classes"] or ()):
        raise InputError(f"{folder} withholds some of its classes. Train it with --classes.")
    if isinstance(data, ProtectedData):
        return replace(data, schema=data.schema.inheriting(described), parent=parent)
    if data.subject and (source := data.source):
        records = replace(source.records, schema=source.records.schema.inheriting(described))
        data = records.beside(source.test, source.origin, source.lenient)
        assert data.source is not None
        data = replace(data, source=replace(data.source, records=replace(records, parent=parent)))
    _check_outputs(data, described, folder)
    return replace(data, parent=parent)


def with_own_seed(settings: Settings, parent: Parent | None) -> Settings:
    """A run with its parent's seed would repeat that noise, which cancels between the two."""
    if parent is None or settings.seed is None:
        return settings
    drawn = Secret.from_seed(settings.seed).generator(hashlib.sha256(parent.archive).hexdigest())
    return replace(settings, seed=int(drawn.integers(2**53)))


def with_ancestors(summary: Mapping[str, Any], parent: Parent) -> dict[str, Any]:
    """Returns the keys of a run's summary that change because it has a parent."""
    if not parent.ancestors:
        return {"public_facts": [*summary["public_facts"], _PUBLIC]}
    found: dict[str, Any] = {"started_from": parent.ancestors}
    if summary["epsilon"] is None:
        return found
    plans = [plan_spent(summary), *(Plan.from_json(each["plan"]) for each in parent.ancestors)]
    (epsilon, accountant), delta = spent_together(plans)
    epsilon = max(epsilon, summary["epsilon"], *(each["epsilon"] for each in parent.ancestors))
    return found | {
        "epsilon": finite_or_none(epsilon),
        "delta": delta,
        "accountant": accountant,
        "tf_privacy_epsilon": None,
        "own_epsilon": summary["epsilon"],
        "own_delta": summary["delta"],
    }


def _ancestors(summary: Any, archive: bytes, folder: Path, claims_everyone: bool) -> list[Any]:
    if summary["epsilon"] is None:
        raise InputError(f"{folder} has no guarantee, so no run from it has one. {_IF_PUBLIC}")
    # A summary without a subject is of a built-in data set, or from before everyone was protected.
    is_tested = "the test data" in summary.get("subject", {}).get("declared", [])
    is_counted = summary.get("plan", {}).get("is_counted") or DEALT in summary["public_facts"]
    is_tested &= bool(is_counted or summary["settings"].get("population"))
    is_built_in = "subject" not in summary and "version" in summary
    covers_everyone = summary.get("protects_everyone") or is_tested or is_built_in
    if claims_everyone and not covers_everyone:
        raise InputError(
            f"{folder} left some clients, or their number, unprotected. Train "
            f"afresh, or with --no-protect-everyone. {_IF_PUBLIC}"
        )
    own = {
        "model_sha256": hashlib.sha256(archive).hexdigest(),
        "epsilon": summary.get("own_epsilon", summary["epsilon"]),
        "delta": summary.get("own_delta", summary["delta"]),
        "seeded": summary["seeded"],
        "plan": plan_spent(summary).to_json(),
    }
    return [*summary.get("started_from", []), own]


def _check_network(settings: Settings, parent: Parent, folder: Path) -> None:
    """Your own function may have another name now. Its weights' shapes then tell."""
    if parent.model in MODELS:
        fits = settings.model in ("auto", parent.model) and settings.hidden in (None, parent.hidden)
        remedy = "Leave out --model and --hidden."
    else:
        fits, remedy = settings.model not in MODELS, "Give that function as the model again."
    if not fits:
        raise InputError(
            f"{folder} holds the model {parent.model}, which a run from it keeps. {remedy}"
        )


def _check_outputs(data: FederatedData, described: Mapping[str, Any], folder: Path) -> None:
    tokens = data.vocabulary and list(data.vocabulary.tokens)
    theirs = (
        described["classes"],
        (words := described.get("vocabulary")) and words.get("tokens", []),
    )
    if (data.classes and list(data.classes), tokens) != theirs:
        raise InputError(f"{folder} predicts other classes or tokens than this data has.")


def for_pretrained(data: Loaded, runs: Sequence[Settings]) -> Loaded:
    """Returns the texts as the runs' pretrained model, if they have one, cuts them into tokens."""
    if len(sources := {each.pretrained for each in runs}) > 1:
        raise InputError("The runs of a sweep share their tokens, so it can't vary pretrained.")
    if (source := sources.pop()) is None:
        return data
    require_torch("A pretrained language model")
    records = data if isinstance(data, ProtectedData) else data.source and data.source.records
    if not (records and isinstance(records.schema, TextSchema)):
        raise InputError("A pretrained language model needs texts. Give the task next-token.")
    if records.schema.tokens or records.schema.unit != TOKEN_UNITS[0]:
        raise InputError("A pretrained model has its own tokens. Leave out --tokens and --classes.")
    vocabulary = PretrainedVocabulary(Pin.find(source, LANGUAGE_MODEL))
    from tff_clientdp.backends.torch.lora import AdaptedModel

    AdaptedModel(vocabulary.pin, 1)  # What can't be adapted is refused before anything is spent.
    schema = replace(records.schema, pretrained=vocabulary)
    if isinstance(data, ProtectedData):
        return replace(data, schema=schema)
    assert data.source is not None
    tested = data.source.test, replace(data.source.origin, notices=()), data.source.lenient
    return replace(records, schema=schema).beside(*tested)
