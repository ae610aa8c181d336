import numpy as np
import pandas as pd
import pytest

from tff_clientdp.privacy.accounting.spending import describe_privacy, epsilon_by_round
from tff_clientdp.report.results import Results
from tff_clientdp.runs.defaults import plan_for, with_defaults
from tff_clientdp.runs.settings import Settings
from tff_clientdp.runs.storage.records import DIAGNOSTICS, FORMAT, RunRecord, Study

CLIENTS = 1000
SETTINGS = {"rounds": 20, "noise_multiplier": 1.0, "clients_per_round": 100, "accountant": "rdp"}


def build_run(label="run", *, score=0.9, metric="accuracy", done=None, summary=None, **settings):
    """A record with a real plan's privacy facts, and made-up curves that end at `score`."""
    filled = with_defaults(Settings(**SETTINGS | settings), CLIENTS)
    plan, values = plan_for(filled, CLIENTS), filled.as_json()
    done = plan.rounds if done is None else done
    rounds = build_rounds(plan, values, metric, score).iloc[:done]
    last = rounds.iloc[-1].dropna().to_dict() if done else {}
    bound = plan.clipping.statistic_bound(1)
    split = plan.noise.split(plan.noise_multipliers[-1], plan.clients_per_round[-1], bound)
    updates = round(sum(plan.clients_per_round[:done]))
    facts = describe_privacy(plan, done) | {
        "format": FORMAT,
        "tf_privacy_epsilon": None,
        "update_noise_multiplier": split.update_multiplier,
        "count_noise_stddev": split.count_stddev,
        "planned_rounds": plan.rounds,
        **{name: last.get(name) for name in ("accuracy", "rmse", "clip_norm")},
        "clipping": values["clipping"],
        "clients": CLIENTS,
        "clients_per_round": values["clients_per_round"],
        "client_updates": updates,
        "parameters": 650,
        "bytes_sent": 4 * 650 * updates,
        "data": "digits",
        "public_facts": ["The number of clients is public."],
        "seeded": values.pop("seed") is not None,
        "settings": values,
    }
    return RunRecord(label, facts | (summary or {}), rounds)


def build_rounds(plan, values, metric, score):
    progress = np.arange(1, plan.rounds + 1) / plan.rounds
    epsilon = pd.Series(epsilon_by_round(plan)).replace(np.inf, np.nan)
    moving = 2 + (values["clip_norm"] - 2) * (1 - progress) ** 3
    clip_norm = {"fixed": values["clip_norm"], "none": np.nan}.get(values["clipping"], moving)
    columns = {
        "round": np.arange(1, plan.rounds + 1),
        "epsilon": np.nan if plan.no_guarantee else epsilon,
        "nominal_epsilon": epsilon if plan.no_guarantee else np.nan,
        "clip_norm": clip_norm,
        "signal_to_noise": 1 / (progress + clip_norm),
        "accuracy": score * (1 - (1 - progress) ** 4) if metric == "accuracy" else np.nan,
        "rmse": score * (1 + (1 - progress) ** 4) if metric == "rmse" else np.nan,
    }
    return pd.DataFrame(
        columns | dict.fromkeys(DIAGNOSTICS if values["diagnostics"] else (), progress)
    )


def build_results(*runs, kind=None, failures=None):
    return Results(Study(kind or ("train" if len(runs) == 1 else "sweep"), runs, failures or {}))


@pytest.fixture
def run():
    return build_run


@pytest.fixture
def results():
    return build_results


@pytest.fixture
def comparison():
    return build_results(
        build_run("no privacy", score=0.95, clipping="none", noise_multiplier=None),
        build_run("fixed 10", score=0.4, clipping="fixed", clip_norm=10),
        build_run("fixed 0.1", score=0.7, clipping="fixed", clip_norm=0.1),
        build_run("fixed 1", score=0.88, clipping="fixed", clip_norm=1),
        build_run("adaptive", score=0.9),
        kind="compare",
    )
