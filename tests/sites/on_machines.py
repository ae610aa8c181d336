"""Three sites on machines of their own, and a real S3 server. All of them get killed on the way."""

import collections
import contextlib
import json
import sys
from pathlib import Path

import namespaces
import pandas as pd

import tff_clientdp as cdp
from tff_clientdp.sites.store import Store

root, posted = Path(sys.argv[1]), collections.defaultdict(set)
table, names = pd.read_csv(root / "visits.csv"), ["a", "b", "c"]
flags = "site join plan.json --key key --data rows --out run --budget budget.json --wait 300"


def join(name):
    rows = ["rows.csv", "rows.parquet"][name == "b"]
    words = flags.replace("rows", rows).replace(" key ", f" {name} ").split()
    return sites.run(
        name, [sys.executable, "-m", "tff_clientdp", *words, "--model", "own.py:build"]
    )


def note(step):
    for name in store.names(step):
        posted[f"{step}/{name}"].add(store.read(step, name, 2**20).hex())


def reach(step):
    def is_there():
        assert all(each.poll() is None for each in running.values())
        return store.names(step)

    namespaces.until(is_there, 300)
    for earlier in range(step + 1):
        note(earlier)


with namespaces.Sites(root) as sites:
    keys = [cdp.site_key(root / name / name) for name in names]
    settings = cdp.Settings(epsilon=3, rounds=20, model=f"{root}/own.py:build")
    columns = {"client_column": "id", "label_column": "ill", "classes": ["No", "Yes"]}
    cdp.site_plan(keys, settings, exchange=sites.address("run"), out=root / "plan.json", **columns)
    for name in names:
        rows = table[table["site"] == name].drop(columns="site")
        rows.to_csv(root / name / "rows.csv", index=False)
        rows.to_parquet(root / name / "rows.parquet", index=False)
        cdp.budget(root / name / "budget.json", 4)
        for file in ("plan.json", "own.py"):
            (root / name / file).write_bytes((root / file).read_bytes())
    store, running = Store(sites.address("run")), {name: join(name) for name in names}
    # Among the statistics, in training, and among the scores.
    for step, victim in [(4, "a"), (20, "server"), (26, "b"), (44, "c")]:
        reach(step)
        if victim == "server":
            sites.kill_server()
            sites.start_server()
        else:
            sites.kill(running[victim])
            running[victim] = join(victim)
    statuses = [each.wait(300) for each in running.values()]
    for step in range(200):
        with contextlib.suppress(OSError):
            note(step)
    found = {"statuses": statuses, "is_isolated": sites.is_isolated}
    (root / "found.json").write_text(
        json.dumps(found | {"posted": {k: list(v) for k, v in posted.items()}})
    )
