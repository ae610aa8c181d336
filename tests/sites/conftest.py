"""Sites with keys and a plan. They join in threads, with nothing but the protocol, or in full."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

import tff_clientdp as cdp
from tff_clientdp.privacy.mechanisms.sites import Request
from tff_clientdp.privacy.plan import EVERYONE
from tff_clientdp.sites.journal import Journal
from tff_clientdp.sites.keys import fingerprint, read_secret
from tff_clientdp.sites.member import Greeting, Member
from tff_clientdp.sites.store import Store

NAMES = ("a", "b", "c")
COLUMNS = {"client_column": "id", "label_column": "ill", "classes": ["No", "Yes"]}


class Group:
    names = NAMES

    def __init__(self, root):
        self.root, self.exchange = root, root / "exchange"
        self.keys = [cdp.site_key(root / name) for name in NAMES]
        self.plan = self.new_plan("plan.json")

    def new_plan(self, name, settings=None, **table):
        settings = cdp.Settings(**{"epsilon": 3, "rounds": 4} | (settings or {}))
        where = {"exchange": self.exchange, "out": self.root / name}
        return cdp.site_plan(self.keys, settings, **where, **COLUMNS | table)

    def file_of(self, name):
        return fingerprint(bytes.fromhex(self.plan.sites[name]))

    @contextlib.contextmanager
    def member(self, name, store=None, plan=None, patience=20, **greeting):
        plan, key = plan or self.plan, read_secret(self.root / name)
        store = store or Store(str(self.exchange))
        said = {"plan": plan.hash, "version": "1", "header": {"age": "present"}, "has_budget": True}
        with (
            Journal(self.root / f"run-{name}", plan.hash) as journal,
            Member(plan, key, store, journal, patience) as member,
        ):
            member.greet(Greeting(**said | greeting))
            yield member

    def add_up(self, name, steps=3, size=4, fresh=0, **how):
        """Site number n shares n + step, so each total is known."""
        with self.member(name, **how) as member:
            requests = [Request(f"sum {step}", EVERYONE, 0.01, size) for step in range(steps)]
            shares = (np.full(size, NAMES.index(name) + n + fresh, np.uint64) for n in range(steps))
            return [int(member.total(*pair)[0]) for pair in zip(requests, shares, strict=True)]

    def each(self, job):
        """Returns what each site's job returned or raised."""
        with ThreadPoolExecutor(len(NAMES)) as threads:
            jobs = {name: threads.submit(job, name) for name in NAMES}
        return {name: each.exception() or each.result() for name, each in jobs.items()}


@pytest.fixture
def group(tmp_path):
    return Group(tmp_path)


@pytest.fixture(scope="session")
def visits():
    """The sites differ in size and in their patients' ages."""
    rng, rows = np.random.default_rng(0), 3000
    age = np.repeat(rng.normal(50, 12, rows // 2), 2).round(1)
    city = rng.choice(["Oslo", "Rome", "Lima"], rows)
    risk = (age - 50) / 12 + (city == "Rome") - 1
    return pd.DataFrame(
        {
            "id": [f"p{n // 2:05}" for n in range(rows)],
            "age": age,
            "city": city,
            "ill": np.where(risk + rng.logistic(size=rows) / 2 > 0, "Yes", "No"),
            "site": np.array(NAMES)[np.searchsorted([35, 55], age)],
        }
    )


collect_ignore = ["on_machines.py"]
