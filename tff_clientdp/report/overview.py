"""The few facts that a reader wants first, and their layout for a terminal."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tff_clientdp.privacy.clipping import kind_named
from tff_clientdp.privacy.mechanisms import CHOICES
from tff_clientdp.report.repeats import (
    SCORE_NAMES,
    Repeats,
    baseline_name,
    baseline_of,
    by_label,
    drawn_metrics,
    private,
    scores_of,
    shared,
    together_in_words,
    values_of,
)
from tff_clientdp.report.tables import group_scores_table, printed_table, rounds_done
from tff_clientdp.report.text import (
    ACCOUNTANT_NAMES,
    counted,
    format_delta,
    format_epsilon,
    format_number,
    format_score,
    ranged,
)
from tff_clientdp.runs.storage.records import RunRecord, Study, Summary


def fixed_or_adaptive(runs: Sequence[RunRecord]) -> list[str]:
    """Returns one sentence, or none if the runs are no finished comparison."""
    groups = {group.label: group for group in by_label(runs) if group.finished}
    fixed = [group for label, group in groups.items() if re.fullmatch(r"fixed \S+", label)]
    if not fixed or "adaptive" not in groups:
        return []
    is_noised = all("gain" in run.summary for group in fixed for run in group.runs)
    name = "gain" if is_noised else drawn_metrics(runs)[0]
    best = max(fixed, key=lambda group: _merit(group, name)[0])
    (theirs, their_margin), (ours, our_margin) = (
        _merit(g, name) for g in (best, groups["adaptive"])
    )
    if theirs == ours == -math.inf:
        return []
    by = "the loss" if is_noised else f"the {SCORE_NAMES[name]}".lower().replace("rmse", "RMSE")
    rival = f"the best fixed norm, {best.label.removeprefix('fixed ')}"
    # Exact scores share their test data, so one interval bounds the doubt of their difference.
    margin = math.hypot(our_margin, their_margin) if is_noised else max(our_margin, their_margin)
    if abs(ours - theirs) <= margin and is_noised:
        answer = f"The noised scores can't tell adaptive clipping from {rival}."
    elif abs(ours - theirs) <= margin:
        answer = f"Adaptive, as it needs no tuning. By {by}, it can't be told from {rival}."
    elif ours > theirs:
        answer = f"Adaptive. By {by}, it beats even {rival}."
    else:
        answer = f"Fixed, if you know its norm beforehand. By {by}, {rival}, beats adaptive."
    return [f"Fixed or adaptive? {answer}"]


def _merit(group: Repeats, name: str) -> tuple[float, float]:
    """Returns the mean score, signed so that more is better, and the margin of its interval."""
    summaries: list[Any] = [run.summary for run in group.runs]
    found = [
        each.get("gain")
        if name == "gain"
        else [each.get(name), *each.get("intervals", {}).get(name, [0, 0])]
        for each in summaries
    ]
    if group.diverged or any(each is None or None in each for each in found):
        return -math.inf, 0.0
    value, low, high = (sum(column) / len(found) for column in zip(*found, strict=True))
    margin = (high - low) / 2 / math.sqrt(len(found) if name == "gain" else 1)
    return (value if name in ("accuracy", "gain") else -value), margin


def only_run(study: Study) -> RunRecord | None:
    """Returns the run of a study that is neither a comparison nor a sweep."""
    return study.runs[0] if study.kind == "train" and len(study.runs) == 1 else None


def run_facts(run: RunRecord) -> dict[str, str]:
    summary, facts = run.summary, _score_facts(run)
    if summary["epsilon"] is None:
        facts["Privacy"] = why_no_guarantee(summary)
    else:
        facts["Privacy"] = guarantee([run])
    if search := summary.get("selection"):
        score = SCORE_NAMES.get(search["score"], search["score"])
        facts["Chosen"] = (
            f"{search['chosen']}, by {score if score.isupper() else score.lower()}, in a search "
            f"of {len(search['grid']):,} settings. Being the best, its scores are a little hopeful."
        )
    if summary["nominal_epsilon"] is not None:
        facts["Nominal ε"] = f"{nominal_epsilon(summary)}; not a guarantee"
    if (rule := kind_named(summary["clipping"])).bounds_updates:
        facts["Noise multiplier"] = _noise(summary)
        last = "" if rule.is_constant else ", in the last round"
        facts["Clip norm"] = f"{format_number(summary['clip_norm'])} ({summary['clipping']}{last})"
    if mechanism := mechanism_of(summary):
        facts["Mechanism"] = mechanism
    if summary.get("own_epsilon"):
        facts["Privacy"] += (
            ", with what it started from counted. This run alone takes "
            f"ε = {format_epsilon(summary['own_epsilon'])}"
        )
    elif search:
        facts["Privacy"] += ", with the search counted"
    elif summary.get("training_epsilon") is not None:
        facts["Privacy"] += (
            f". Training alone takes ε = {format_epsilon(summary['training_epsilon'])}"
        )
    facts["Rounds"] = rounds_done([run])
    if private([run]) and summary["seeded"]:
        facts["Seed"] = "Set, so this run is only as private as its seed is secret."
    return facts


def mechanism_of(facts: Mapping[str, Any]) -> str:
    """Lists what differs from a trusted server's independent noise, with secret sampling."""
    return ", ".join(f"{name.replace('_', ' ')} {facts[name]}" for name in CHOICES if name in facts)


def _score_facts(run: RunRecord) -> dict[str, str]:
    summary: dict[str, Any] = dict(run.summary)
    facts, names = {}, scores_of([run])
    is_noised = "scores_note" in summary or summary.get("protects_everyone")
    for name in names or ["accuracy"]:
        if is_noised and summary.get(name) is None:
            continue
        text = ranged(name, summary.get(name), summary.get("intervals", {}).get(name))
        if (level := baseline_of(run).get(name)) is not None:
            beside = (
                "the mean label is" if name == "mean_prediction" else f"{baseline_name([run])} gets"
            )
            interval = summary.get("constant_intervals", {}).get(name)
            text += f"; {beside} {ranged(name, level, interval)}"
        facts[SCORE_NAMES[name]] = text
    gain = summary.get("gain") or [None]
    # It is shown only where its interval tells on which side of the constant the model is.
    if None not in gain and not gain[1] < 0 < gain[2]:
        loss = "mean squared error" if "rmse" in names else "log loss"
        facts["Gain"] = f"{ranged(loss, gain[0], gain[1:])} less {loss} than {baseline_name([run])}"
    if summary.get("mean_of") and SCORE_NAMES["mean_prediction"] in facts:
        facts[SCORE_NAMES["mean_prediction"]] += f", for class {summary['mean_of']}"
    for name, each in summary.get("metrics", {}).items():
        value, constant = map(format_number, (each["value"], each["constant"]))
        facts[f"Metric {name}"] = f"{value}; a constant guess gets {constant}"
    if ngrams := summary.get("ngrams"):
        listed = (
            f"{name} {each['accuracy']:.2%} and {each['perplexity']:.3g}"
            for name, each in ngrams.items()
        )
        facts["n-grams"] = f"{'; '.join(listed)}. These are counted on half of the test data."
    if (clients := summary.get("test_clients")) and summary["groups"]:
        worst, loss = summary["groups"][-1], "rmse" if "rmse" in names else "log_loss"
        facts["Worst tenth"] = (
            f"{SCORE_NAMES[loss]} {format_score(loss, worst[loss])}; on those clients a constant "
            f"guess gets {format_score(loss, worst['constant'][loss])}"
        )
    if examples := summary.get("test_examples"):
        whose = f" of {counted(clients, 'client')}" if clients else ""
        facts["Test data"] = (
            f"{counted(examples, 'example')}{whose}. In brackets are 95% intervals, from "
            f"resampling the {'clients' if clients else 'examples'}."
        )
    for row in group_scores_table(run):
        (column, name), *scores = row.items()
        facts[f"{column}: {name}"] = "; ".join(f"{what} {text}" for what, text in scores)
    if note := summary.get("scores_note"):
        facts["Scores"] = note
    return facts | ({"Warning": summary["verdict"]} if summary.get("verdict") else {})


def _verdicts(runs: Sequence[RunRecord]) -> list[str]:
    labels: dict[str, dict[str, None]] = {}
    for run in runs:
        if verdict := run.summary.get("verdict"):
            labels.setdefault(verdict, {})[run.label] = None
    return [f"{'; '.join(names)}: {verdict}" for verdict, names in labels.items()]


def shared_facts(runs: Sequence[RunRecord]) -> list[str]:
    """Returns the sentences that go under the table of several runs."""
    protected, notes = private(runs), _verdicts(runs)
    exact = [
        run for run in runs if "scores_note" not in run.summary or len(by_label(runs)) < len(runs)
    ]
    if any((mean or 0) > 0 for mean in values_of(exact, "mean_label")):
        whose = f", for class {name}" if (name := shared(runs, "mean_of")) else ""
        notes.append(f"In brackets is the mean prediction's bias against the mean label{whose}.")
    if protected:
        notes.append(f"Each private run: {guarantee(protected)}.")
    notes += together_in_words(runs)
    nominal = any(run.summary["nominal_epsilon"] is not None for run in runs)
    # Beside private runs, the others were just named as left out.
    if nominal or (runs and not protected):
        also = ", whatever its nominal ε" if nominal else ""
        notes.append(f"A run whose ε is 'none' has no privacy guarantee{also}.")
    if any(run.summary["seeded"] for run in protected):
        notes.append("A seeded run is only as private as its seed is secret.")
    noised = dict.fromkeys(run.label for run in runs if "scores_note" in run.summary)
    if 0 < len(noised) < len(by_label(runs)):
        notes.append(f"The scores of {', '.join(noised)} are noised, and the others' are exact.")
    if noised:
        notes.append(
            "A score with a ± is noised, and that gives its 95% interval. One whose "
            "interval says nothing is left out. A capped loss understates a long tail."
            if len(by_label(runs)) == len(runs)
            else "The private runs' scores are noised. A capped loss understates a long tail."
        )
    if len(by_label(runs)) < len(runs):
        notes.append("Scores are the mean ± the standard deviation over repeats.")
    return notes + fixed_or_adaptive(runs)


def guarantee(runs: Sequence[RunRecord]) -> str:
    """Returns an (ε, δ) that holds for each of these private runs, and who computed it."""
    epsilons = [run.summary["epsilon"] or 0.0 for run in runs]
    deltas = [run.summary["delta"] for run in runs]
    epsilon = f"ε {_relation(epsilons)} {format_epsilon(max(epsilons))}"
    delta = f"δ {_relation(deltas)} {format_delta(max(deltas))}"
    accountants = dict.fromkeys(_accountant(run.summary) for run in runs)
    text = f"{epsilon} at {delta}, by {' or '.join(accountants)}"
    if (second_opinion := shared(runs, "tf_privacy_epsilon")) is not None:
        text += f" (TensorFlow Privacy: ε = {format_epsilon(second_opinion)})"
    return text


def nominal_epsilon(summary: Summary) -> str:
    epsilon, delta = format_epsilon(summary["nominal_epsilon"]), format_delta(summary["delta"])
    return f"{epsilon} at δ = {delta}, by {_accountant(summary)}"


def why_no_guarantee(summary: Summary) -> str:
    return summary["no_guarantee"] or "No finite ε was found, so there is no privacy guarantee."


def as_text(study: Study) -> str:
    if run := only_run(study):
        facts = run_facts(run)
        width = max(map(len, facts))
        return "\n".join(f"{name:{width}}  {fact}" for name, fact in facts.items())
    blocks = [
        _aligned(printed_table(study.runs, costs=False)) if study.runs else ["No run has results."],
        shared_facts(study.runs),
    ]
    if study.failures:
        failures = (f"  {name}: {message}" for name, message in study.failures.items())
        blocks.append([f"{counted(len(study.failures), 'run')} failed:", *failures])
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _relation(values: list[float]) -> str:
    return "=" if len(set(values)) == 1 else "≤"


def _accountant(summary: Summary) -> str:
    return ACCOUNTANT_NAMES.get(summary["accountant"], summary["accountant"])


def _noise(summary: Summary) -> str:
    noise = format_number(summary["noise_multiplier"])
    if not summary["count_noise_stddev"]:
        return noise
    scheduled = any(
        isinstance(value, list)
        for value in (summary["noise_multiplier"], summary["clients_per_round"])
    )
    return (
        f"{noise} ({'last round: ' if scheduled else ''}"
        f"{format_number(summary['update_noise_multiplier'])} on the updates, deviation "
        f"{format_number(summary['count_noise_stddev'])} on the clipping count)"
    )


def _aligned(rows: list[dict[str, str]]) -> list[str]:
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    first, *others = (max(map(len, column)) for column in zip(*lines, strict=True))
    return [
        "  ".join([label.ljust(first), *map(str.rjust, cells, others)]).rstrip()
        for label, *cells in lines
    ]
