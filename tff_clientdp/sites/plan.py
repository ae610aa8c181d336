"""The plan that all sites agree on: who they are, what they train, and what it spends."""

from __future__ import annotations

import functools
import hashlib
import inspect
import json
import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from tff_clientdp.data.schemas import TASK
from tff_clientdp.data.sites import DECLARE_LABELS, checked_names
from tff_clientdp.data.table_loader import from_table
from tff_clientdp.data.text import LANGUAGE_MODEL
from tff_clientdp.errors import InputError
from tff_clientdp.jsonable import as_json
from tff_clientdp.models import MODELS
from tff_clientdp.privacy.accounting.spending import capacity, default_delta
from tff_clientdp.privacy.clipping import CLIPPINGS
from tff_clientdp.privacy.mechanisms.sites import Sites
from tff_clientdp.report.text import format_delta, without_controls
from tff_clientdp.runs.defaults import DEFAULT_EPSILON, has_guarantee
from tff_clientdp.runs.protection import check_for_sites, for_sites
from tff_clientdp.runs.settings import Settings, declared
from tff_clientdp.runs.storage import folder as storage
from tff_clientdp.runs.storage.records import as_path, read_json
from tff_clientdp.sites.keys import fingerprint, read_public
from tff_clientdp.sites.store import checked_address
from tff_clientdp.tables.declared import read_facts
from tff_clientdp.tables.pretrained.networks import IMAGE, TEXT
from tff_clientdp.tables.pretrained.pins import Pin

FORMAT = 1
# These lie on each site's own disk. The plan holds only their hashes, and so names no code to run.
LOCAL = ("model", "test", "text_encoder", "image_encoder", "pretrained")
_SETTINGS = {"model", "pretrained"}
_NOT_PLANNED = {
    "table",
    "site_column",
    "sites",
    "clients",
    "protect_everyone",
    "encoding",
    "features_in",
}
TABLE_OPTIONS = tuple(n for n in inspect.signature(from_table).parameters if n not in _NOT_PLANNED)
_DEFAULT_SETTINGS = Settings()


@dataclass(frozen=True, repr=False)
class SitePlan:
    """What the sites agree on. Print it to read it, and compare its `hash` with the other sites.

    Attributes:
        sites: Each one's public key, by its name.
        table: The options of `from_table`.
        settings: Those that were given.
        files: The hashes of any own model, test data and pretrained models.
        nonce: Makes the hash of each plan its own.
    """

    sites: dict[str, str]
    exchange: str
    table: dict[str, Any]
    settings: dict[str, Any]
    files: dict[str, str]
    nonce: str

    @classmethod
    def read(cls, path: Path) -> SitePlan:
        if not path.is_file():
            raise InputError(f"There is no plan {path}. Make one with site plan.")
        (plan := read_json(path, cls)).check()
        return plan

    @functools.cached_property
    def hash(self) -> str:
        """It doesn't depend on the file's spacing or line ends."""
        content = [FORMAT, list(self.sites), as_json(self)]
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()

    @functools.cached_property
    def capacity(self) -> float:
        """The most that a client's releases may cost together."""
        return capacity(self.settings["epsilon"], self.settings["delta"]) * (1 + 1e-6)

    def check(self) -> None:
        """Each site checks the plan for itself, as whoever made it isn't trusted."""
        names = checked_names(self.sites)
        keys = {key for key in self.sites.values() if re.fullmatch("[0-9a-f]{64}", key)}
        if len(keys) < len(names):
            raise InputError("Each site needs a public key of its own.")
        unknown = self.table.keys() - {*TABLE_OPTIONS} | self.table.keys() & {*LOCAL}
        unknown |= self.settings.keys() - declared(Settings).keys() | self.files.keys() - {*LOCAL}
        if unknown:
            raise InputError(f"A plan can't hold {min(unknown)}.")
        given = self.settings
        is_built_in = given.get("model", "auto") in (*MODELS,)
        if (
            not is_built_in
            or "pretrained" in given
            or given.get("clipping", "fixed") not in (*CLIPPINGS,)
        ):
            raise InputError("A site runs no code that a plan names. Use a built-in clipping rule.")
        if not isinstance(self.table.get("public", {}), dict):
            raise InputError("A plan holds the public facts themselves, and no path to them.")
        if not (given.get("epsilon") and given.get("delta")):
            raise InputError("Sites fix their budget first. Give --epsilon beside the noise.")
        settings = self.settings_with(
            {"pretrained": "a/model"} if "pretrained" in self.files else {}
        )
        if settings.seed is not None or settings.diagnostics or not has_guarantee(settings):
            raise InputError(
                "Sites refuse a seed, diagnostics, and clipping or noise that gives no guarantee."
            )
        check_for_sites(settings, len(names))
        if "label_column" not in self.table and "text_columns" not in self.table:
            raise InputError("Name the column to predict with --label-column (label_column=).")
        if not ({"classes", "task", "public"} & self.table.keys() or "test" in self.files):
            raise InputError(DECLARE_LABELS)

    def settings_with(self, local: Mapping[str, Any]) -> Settings:
        """Takes the site's own copies, by their names in `LOCAL`."""
        settings = Settings(**self.settings | {n: local[n] for n in local.keys() & _SETTINGS})
        return for_sites(settings, Sites(tuple(self.sites)))

    def name_of(self, key: Ed25519PrivateKey) -> str:
        public = key.public_key().public_bytes_raw()
        for name in (name for name in self.sites if self.sites[name] == public.hex()):
            return name
        raise InputError(
            f"The key {fingerprint(public)} is not among the plan's, so nothing was spent."
        )

    def __repr__(self) -> str:
        given, colluders = self.settings, self.settings.get("max_colluders", 1)
        who = (
            f"each value of {self.table['client_column']!r}"
            if "client_column" in self.table
            else "each whole site"
        )
        options = self.table | {n: v for n, v in given.items() if n not in ("epsilon", "delta")}
        lines = [
            f"Plan {self.hash}",
            f"It spends ε = {given['epsilon']:g} at δ = {format_delta(given['delta'])} for {who}, "
            f"against the exchange and any {colluders} of these {len(self.sites)} sites:",
            *(f"  {fingerprint(bytes.fromhex(key))}  {name}" for name, key in self.sites.items()),
            f"Exchange: {self.exchange}",
            *(
                f"{name}: {json.dumps(value, ensure_ascii=False)}"
                for name, value in options.items()
            ),
            *(f"{name}: each site's own copy, {digest}" for name, digest in self.files.items()),
        ]
        return "\n".join(without_controls(line.replace("\n", " ")) for line in lines)


def site_plan(
    keys: Iterable[str | Path],
    settings: Settings = _DEFAULT_SETTINGS,
    *,
    exchange: str | Path,
    out: str | Path,
    **table: Any,
) -> SitePlan:
    """Writes the plan of a run across sites. It reads no site's data, and spends nothing.

    Args:
        keys: The files of the sites' public keys. Each one's name, less `.pub`, names its site.
        exchange: An empty folder, or an address such as `s3://bucket/folder`, that all sites reach.
        out: The plan's file, of which each site gets a copy.
        table: The options of `from_table`, such as `client_column`, `label_column` and `classes`.
    """
    paths, file = [as_path("keys", each) for each in keys], as_path("out", out)
    names = checked_names(path.name.removesuffix(".pub") for path in paths)
    if file.exists():
        raise InputError(f"{file} exists, and sites may be following it. Choose another name.")
    if not isinstance(settings.model, str) or not isinstance(settings.clipping, str | None):
        raise InputError("Across sites, give a model as FILE.py:FUNCTION, and a built-in rule.")
    usual = vars(_DEFAULT_SETTINGS)
    given = {name: value for name, value in vars(settings).items() if value != usual[name]}
    if settings.noise_multiplier is None:
        given.setdefault("epsilon", DEFAULT_EPSILON)
    given.setdefault("delta", default_delta(1))
    table = {name: value for name, value in table.items() if value is not None}
    local = {name: table.pop(name) for name in LOCAL if name in table and name != "model"}
    local |= {"model": given.pop("model")} if settings.model_file else {}
    if settings.pretrained:
        local["pretrained"], table["task"] = given.pop("pretrained"), TASK
    if "public" in table:
        table["public"] = dict(read_facts(table["public"]))
    plan = SitePlan(
        {name: read_public(path).hex() for name, path in zip(names, paths, strict=True)},
        checked_address(exchange),
        as_json(table),
        as_json(given),
        hashes_of(local),
        secrets.token_hex(16),
    )
    plan.check()
    storage.make_folder(file.parent)
    storage.write_json(file, {"format": FORMAT, **as_json(plan)})
    return plan


def hashes_of(local: Mapping[str, Any]) -> dict[str, str]:
    """Takes what lies on a site's own disk, by its name in `LOCAL`."""
    found = {}
    for name, given in local.items():
        if role := next(
            (each for each in (TEXT, IMAGE, LANGUAGE_MODEL) if each.option == name), None
        ):
            found[name] = Pin.find(given, role).sha256
            continue
        place, _, function = str(given).rpartition(":") if name == "model" else (given, "", "")
        if not (path := as_path(name, place)).is_file():
            raise InputError(f"Across sites, {name} must be one file, and {path} is none.")
        found[name] = f"{hashlib.sha256(path.read_bytes()).hexdigest()} {function}".strip()
    return found
