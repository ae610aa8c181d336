"""Splits real tables unevenly among sites. It compares their skill with pooling, and times them.

The skills come from `site_column`, which runs the sites' arithmetic in one program. The times and
bytes come from real sites, in network namespaces, with an S3 server (SeaweedFS's `weed`) between.
"""

import contextlib
import io
import json
import os
import resource
import sys
import tempfile
import time
import warnings
from pathlib import Path

import central_models
import common
import namespaces
import numpy as np
import pandas as pd
from scipy.optimize import brentq
from table_sources import TABLES

import tff_clientdp as cdp
from tff_clientdp.privacy.accounting.spending import capacity
from tff_clientdp.sites.store import Store

SPLIT_BY = {"rwm5yr": "age", "covid": "age", "flights_july": "carrier"}
EPSILON, DELTA, QUIET = 3, 1e-5, cdp.Execution(progress=False)
# The sites that are tried alone, by their place among the sizes.
ALONE = {"median": 0.5, "largest": 1.0}


def with_sites(table: pd.DataFrame, column: str, count: int) -> pd.DataFrame:
    """Sorts the clients by their first value. The largest site gets ten times the smallest's."""
    first = table.groupby("client")[column].first().sort_values(kind="stable")
    ends = np.cumsum(np.geomspace(1, 10, count))
    places = np.searchsorted(ends / ends[-1], (np.arange(len(first)) + 0.5) / len(first))
    return table.assign(site=table["client"].map(pd.Series(places, first.index)).map("s{}".format))


def declarations(table: pd.DataFrame) -> dict:
    """The classes, and the categories of each column that has few. All else is learnt or hashed."""
    words = table.drop(columns=["client", "label"]).select_dtypes(object).fillna("")
    few = {n: {"categories": sorted(set(words[n]))} for n in words if words[n].nunique() <= 20}
    classes = sorted(set(table["label"].astype(str)))
    columns = {"client_column": "client", "label_column": "label"}
    return columns | {"classes": classes, "public": {"columns": few}}


def loss(rows: pd.DataFrame, new: pd.DataFrame, options: dict, epsilon: float, seed: int) -> float:
    with contextlib.redirect_stderr(io.StringIO()):
        settings = cdp.Settings(epsilon=epsilon, seed=seed)
        try:
            model = cdp.train(cdp.from_table(rows, **options), settings, execution=QUIET).model
        except cdp.InputError as error:
            if "too few clients" not in str(error):
                raise
            return np.nan
    return central_models.loss(model, new, np.unique(new["label"]))


def same_noise(count: int) -> float:
    """Returns the ε at which one trusted server adds as much noise as all the sites do."""
    wanted = capacity(EPSILON, DELTA) * (count - 1) / count
    return brentq(lambda each: capacity(each, DELTA) - wanted, 0.1, EPSILON)


def skills(name: str, counts: list[int], seed: int) -> list[dict]:
    """A refused run counts as the constant guess."""
    source, table = TABLES[name], TABLES[name].read()
    (seen, new), options = central_models.split(table, seed), declarations(table)
    classes = np.unique(table["label"])
    constant, linear, trees = central_models.baselines(source, seen, new, classes)
    central, found = min(linear, trees), []
    for count in counts:
        rows, names = with_sites(seen, SPLIT_BY[name], count), [f"s{n}" for n in range(count)]
        at_sites = options | {"site_column": "site", "sites": names}
        losses = {
            "sites": loss(rows, new, at_sites, EPSILON, seed),
            "pooled": loss(seen, new, options, same_noise(count), seed),
        }
        for which, place in ALONE.items():
            own = seen[rows["site"] == names[round(place * (count - 1))]]
            losses[f"{which}_alone"] = loss(own, new, options, EPSILON, seed)
        gains = {key: np.nan_to_num(constant - each) for key, each in losses.items()}
        found.append({"table": name, "count": count, "possible": constant - central, **gains})
    return found


def skill_table(names: list[str], counts: list[int], seeds: range) -> pd.DataFrame:
    runs = pd.DataFrame(row for n in names for seed in seeds for row in skills(n, counts, seed))
    grouped = runs.assign(difference=runs["sites"] - runs["pooled"]).groupby(["table", "count"])
    means = grouped.mean().assign(standard_error=grouped["difference"].sem())
    return means.div(means.pop("possible"), axis=0).rename(columns={"sites": "skill"}).reset_index()


def cpu_of_children() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def timed(root: Path, count: int, delay: float) -> dict:
    """Each site is a whole `site join`, from its file to its report."""
    source = TABLES["rwm5yr"]
    table, names = source.read(), [f"s{n}" for n in range(count)]
    rows, options = with_sites(table, "age", count), declarations(table)
    command = [sys.executable, "-m", "tff_clientdp"]
    with namespaces.Sites(root, delay) as machines:
        keys = [cdp.site_key(root / name / name) for name in names]
        where = {"exchange": machines.address("run"), "out": root / "plan.json"}
        cdp.site_plan(keys, cdp.Settings(epsilon=EPSILON), **where, **options)
        for name in names:
            table[rows["site"] == name].to_csv(root / name / "rows.csv", index=False)
            (root / name / "plan.json").write_bytes((root / "plan.json").read_bytes())
        (root / "pooled").mkdir()
        table.to_csv(root / "pooled/rows.csv", index=False)
        pooling = (
            "train --client-column client --label-column label --classes False,True --epsilon 3"
        )
        jobs = {"pooled": {"pooled": pooling}}
        jobs["sites"] = {name: f"site join plan.json --key {name}" for name in names}
        found: dict = {"count": count, "delay": delay}
        for kind, lines in jobs.items():
            began, cpu = time.monotonic(), cpu_of_children()
            flags = ["--data", "rows.csv", "--out", "run", "--workers", "1"]
            running = [
                machines.run(n, [*command, *line.split(), *flags]) for n, line in lines.items()
            ]
            if any([each.wait() for each in running]):  # noqa: C419
                raise RuntimeError((root / min(lines) / "log.txt").read_text())
            found[f"{kind}_seconds"] = time.monotonic() - began
            found[f"{kind}_cpu_each"] = (cpu_of_children() - cpu) / len(lines)
        store, sizes = Store(machines.address("run", is_for_sites=False)), []
        while posted := store.names(len(sizes)):
            sizes.append(len(store.read(len(sizes), min(posted), 2**30)))
    summary = json.loads((root / "s0/run/summary.json").read_text())
    sent = {"steps": len(sizes), "bytes_posted_each": sum(sizes), "header": min(sizes)}
    return found | sent | {"weights": summary["parameters"], "auc": summary["auc"]}


def main() -> None:
    options = common.parser(__doc__)
    options.add_argument("--counts", nargs="+", type=int, default=[3, 10, 50])
    options.add_argument("--seeds", type=int, default=5)
    options.add_argument("--times", action="store_true", help="time real sites instead")
    options.add_argument("--inside", nargs=3, help="for the script's own use")
    arguments = common.parse(options)
    warnings.simplefilter("ignore")
    if arguments.inside:
        root, count, delay = arguments.inside
        Path(root, "found.json").write_text(json.dumps(timed(Path(root), int(count), float(delay))))
    elif arguments.times:
        found = []
        for count, delay in [*((count, 0) for count in arguments.counts), (3, 0.1)]:
            with tempfile.TemporaryDirectory() as root:
                inside = [
                    sys.executable,
                    os.path.abspath(__file__),
                    "--inside",
                    root,
                    str(count),
                    str(delay),
                ]
                namespaces.launch(inside).wait()
                found.append(json.loads(Path(root, "found.json").read_text()))
        common.save_table(pd.DataFrame(found), arguments.results / "site_times.csv")
    else:
        asked = list(SPLIT_BY), arguments.counts, range(8, 8 + arguments.seeds)
        table = skill_table(*(["rwm5yr"], [3], range(1)) if arguments.quick else asked)
        common.save_table(table, arguments.results / "sites.csv")


if __name__ == "__main__":
    main()
