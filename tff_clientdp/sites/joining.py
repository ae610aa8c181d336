"""One site's whole part: it checks its file, greets the others, and trains as any run does."""

from __future__ import annotations

import contextlib
import sys
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from tff_clientdp import api
from tff_clientdp.data.built_in import Loaded
from tff_clientdp.data.records import ProtectedData
from tff_clientdp.data.table_loader import from_table
from tff_clientdp.errors import InputError, TooFewClientsError, check_number
from tff_clientdp.privacy.mechanisms.sites import Request, Sites
from tff_clientdp.privacy.plan import EVERYONE
from tff_clientdp.report.results import Results
from tff_clientdp.runs.protection import check_provable
from tff_clientdp.runs.settings import Execution
from tff_clientdp.runs.storage.budget_file import BudgetFile
from tff_clientdp.runs.storage.records import as_path
from tff_clientdp.sites.journal import Journal
from tff_clientdp.sites.keys import fingerprint, read_secret
from tff_clientdp.sites.member import Greeting, Member, greeting_of
from tff_clientdp.sites.plan import LOCAL, TABLE_OPTIONS, SitePlan, hashes_of
from tff_clientdp.sites.protocol import Fault
from tff_clientdp.sites.store import Store, checked_address
from tff_clientdp.tables.reading import TableSource

_DEFAULT_EXECUTION = Execution()


@dataclass(frozen=True, eq=False, kw_only=True)
class RealSites(Sites):
    """The sites as one of them sees them."""

    member: Member = field(repr=False)
    plan_hash: str

    @property
    def facts(self) -> tuple[str, ...]:
        return (
            f"The sites are {', '.join(self.names)}, and no record left any of them. Each is taken "
            f"to have checked, by another channel, that all hold the plan {self.plan_hash}.",
            "If a site's table had typed columns, as a DataFrame or a Parquet file does, how those "
            "types were chosen is outside the guarantee.",
        )

    def total(self, request: Request, share: np.ndarray) -> np.ndarray:
        return self.member.total(request, share)

    def agreed(self, label: str, values: np.ndarray, about: str = "") -> np.ndarray:
        """The first site's share is the values' bits, and every other's is 0."""
        content = np.ascontiguousarray(values).tobytes()
        words = np.frombuffer(content + bytes(-len(content) % 8), np.uint64)
        request = Request(label, EVERYONE, 0.0, words.size, about)
        total = self.total(request, words if self.own == self.names[0] else 0 * words)
        found = np.frombuffer(total.tobytes()[: len(content)], values.dtype).reshape(
            np.shape(values)
        )
        if (np.isfinite(found) != np.isfinite(values)).any():
            raise Fault(f"A site has sent nonsense for {label}.")
        return found.copy()


def site_join(
    plan: str | Path,
    data: TableSource,
    *,
    key: str | Path,
    out: str | Path,
    budget: api.Budget = None,
    plan_hash: str | None = None,
    exchange: str | Path | None = None,
    encoding: str | None = None,
    model: str | None = None,
    test: str | Path | None = None,
    text_encoder: str | Path | None = None,
    image_encoder: str | Path | None = None,
    pretrained: str | Path | None = None,
    wait: float | None = None,
    execution: Execution = _DEFAULT_EXECUTION,
) -> Results:
    """Takes one site's part in a run, or resumes it. Every site ends with the same model.

    Only masked, noised sums leave the site. The plan's ε holds for each client who is at this site
    alone, against the exchange and as many other sites as the plan allows to collude.

    Args:
        plan: The file that `site_plan` wrote.
        data: This site's own table.
        key: The file of this site's secret key.
        out: The run's folder. Never go on from an older copy of it.
        budget: This site's own budget file, which is charged before any share is posted.
        plan_hash: The hash that the sites have agreed on. Any other plan is refused.
        exchange: Where this site reaches the exchange, if not where the plan says.
        encoding: That of this site's file, such as cp1252. By default UTF-8.
        model: This site's copy of the plan's own model, as FILE.py:FUNCTION.
        test: This site's copy of the plan's public test data.
        text_encoder: Where this site finds the plan's text encoder.
        image_encoder: The same for its image encoder.
        pretrained: The same for its pretrained language model.
        wait: The most seconds to wait for one step. By default there is no limit.
    """
    agreed, folder = SitePlan.read(as_path("plan", plan)), as_path("out", out)
    if execution.progress:
        print(f"{agreed}\n", file=sys.stderr)
    if plan_hash is not None and plan_hash.strip().lower() != agreed.hash:
        raise InputError(f"The plan's hash is {agreed.hash}, and not the one that was given.")
    if execution.engine != "fast":
        raise InputError("A site trains on the fast engine. Leave out the engine.")
    patience = None if wait is None else check_number("wait", wait, above=0)
    budget = budget if budget is None or isinstance(budget, BudgetFile) else api.budget(budget)
    local = {
        n: v
        for n, v in zip(LOCAL, (model, test, text_encoder, image_encoder, pretrained), strict=True)
        if v is not None
    }
    _check_files(agreed, local)
    settings, signing = agreed.settings_with(local), read_secret(as_path("key", key))
    store = Store(checked_address(exchange or agreed.exchange))
    greeting = Greeting(agreed.hash, version("tff-clientdp"), {}, True)
    try:
        name = agreed.name_of(signing)
    except InputError:
        # The others then learn why they are kept waiting.
        with contextlib.suppress(OSError):
            unknown = fingerprint(signing.public_key().public_bytes_raw())
            store.write(0, unknown, greeting_of(signing, greeting))
        raise
    with (
        Journal(folder, agreed.hash) as journal,
        Member(agreed, signing, store, journal, patience) as member,
    ):
        if refusal := journal.fact("refusal"):
            raise InputError(refusal)
        sites = RealSites(
            tuple(agreed.sites), name, journal.secret("coins"), member=member, plan_hash=agreed.hash
        )
        options: Any = (
            agreed.table
            | {n: v for n, v in local.items() if n in TABLE_OPTIONS}
            | {"features_in": folder}
        )
        table = from_table(data, sites=sites, encoding=encoding, **options)
        check_provable(table, settings)
        has_budget = bool(journal.last(1)) or _has_room(budget, agreed, execution.progress)
        member.greet(Greeting(greeting.plan, greeting.version, _header(table), has_budget))
        try:
            return api.train(table, settings, out=folder, budget=budget, execution=execution)
        except TooFewClientsError as error:
            # The same totals would refuse it again, and the budget file be charged again.
            journal.fact("refusal", str(error))
            raise


def _check_files(plan: SitePlan, local: dict[str, Any]) -> None:
    ours = hashes_of(local)
    for name in (each for each in LOCAL if ours.get(each) != plan.files.get(each)):
        flag = "--" + ("test-data" if name == "test" else name.replace("_", "-"))
        if name not in ours:
            raise InputError(f"The plan needs this site's own copy of its {flag}. Give that flag.")
        raise InputError(f"{flag} is not the plan's, whose hash is {plan.files.get(name)}.")


def _has_room(budget: BudgetFile | None, plan: SitePlan, is_shown: bool) -> bool:
    if budget is None:
        return True
    ledger = budget.ledger
    cost, whole = ledger.filter.of_gaussian(plan.capacity), ledger.filter.capacity
    if is_shown:
        shares = (
            f"{cost / whole:.1%} of this site's budget file, of which {ledger.left / whole:.1%}"
        )
        print(f"It takes {shares} is left.", file=sys.stderr)
    return cost <= ledger.left


def _header(data: Loaded) -> dict[str, str]:
    """Returns what the encoding takes from a file without noise."""
    records = data if isinstance(data, ProtectedData) else data.source and data.source.records
    assert records
    asked, rows = records.schema.asked, records.examples.rows
    return {
        name: f"of shape {rows.arrays(name).shape[1:]}" if rows.holds_arrays(name) else "present"
        for name in (*asked.get("features", ()), *asked.get("columns", ()))
    }
