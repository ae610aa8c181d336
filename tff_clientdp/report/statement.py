"""The privacy statement: what the runs promise, in plain words, and what they don't."""

import functools
import math
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tff_clientdp.privacy.accounting.gaussian import epsilon_between
from tff_clientdp.privacy.accounting.spending import LARGE_EPSILON, capacity
from tff_clientdp.privacy.clipping import kind_named
from tff_clientdp.privacy.mechanisms import noise_of
from tff_clientdp.privacy.participation import participation_named
from tff_clientdp.report.overview import guarantee, nominal_epsilon, why_no_guarantee
from tff_clientdp.report.repeats import (
    by_label,
    is_finished,
    private,
    together,
    together_in_words,
    values_of,
)
from tff_clientdp.report.text import counted, format_delta, format_epsilon, format_number
from tff_clientdp.runs.storage.records import DIAGNOSTICS, RunRecord

Runs = Sequence[RunRecord]
Saying = Callable[[RunRecord], str | None]

_PRIVATE_FOLDER = (
    "The folder private/ stays secret. It holds a fingerprint of the data, the clients' coins and "
    "any seed, from which the noise follows."
)
_UNPROTECTED = "The test data, and whatever the scores reveal about it."
_FAILURES = (
    "Errors and warnings on the terminal, and whether a run fails on a record that can't be read "
    "or trained on. Repeating a run until it succeeds doesn't undo that."
)
_TERMINAL = (
    "The checks of the input, which read exact data before anything is released: a file with a "
    "ragged row, a stray quote, a row of totals or a size past the limits is refused. Nor are "
    "errors, warnings and progress on the terminal covered, or the times of the files on disk. "
    "Repeating a refused run spends again."
)
_TUNING = (
    "Tuning settings on these clients, and choosing among runs. Both spend privacy that a run's "
    "ε does not count, unless sweep --select made the choice."
)
_ARITHMETIC = "Attacks on floating-point arithmetic: ε is proved for exact noise."


class Section(NamedTuple):
    title: str
    points: list[str]


def alerts(runs: Runs) -> list[str]:
    """Returns what a reader must know before trusting any figure."""
    protected = private(runs)
    found = _said_of(runs, runs, _no_guarantee)
    if protected and len(protected) < len(runs):
        found.append(
            "The figures of a run with no guarantee are covered by nothing, here or wherever "
            "they are shown. Leave such runs out of a report on real clients that you publish."
        )
    for concern in (_weak_delta, _weak_epsilon, _seeded):
        found += _said_of(protected, runs, concern)
    if sum(run.summary["seeded"] for run in protected) > 1:
        found.append(
            "Runs with the same seed share their noise, so comparing their models can cancel it "
            "even without the seed."
        )
    return found + _said_of(runs, runs, _unfinished)


def sections(runs: Runs) -> list[Section]:
    protected = private(runs)
    if not protected:
        nobody = "Nobody. The model and every figure here may reveal any client's records."
        return [Section("Who is protected", [nobody])] if runs else []
    public_facts = dict.fromkeys(fact for run in protected for fact in run.summary["public_facts"])

    def said(*sayings: Saying) -> list[str]:
        return _all_said(protected, runs, sayings)

    assumed = [*_all_said(protected, protected, [_trust, _secrecy]), _PRIVATE_FOLDER, *public_facts]
    left_out = _all_said(protected, protected, [_test_data, _tuning, _failures, _of_sites])
    found = [
        Section("What this is about", _all_said(runs, runs, [_about, _made_by])),
        Section("Who is protected", said(_client, _unit)),
        Section("The guarantee", [*_guarantees(runs), *said(_two_sites, _extension, _ancestors)]),
        Section("What was declared public", said(_declared)),
        Section("Which files may be shared", [_shareable(runs)]),
        Section("The search", said(_search, _search_secrecy)),
        Section("These runs together", _together(runs)),
        Section("The ledger", _ledgers(protected, runs)),
        Section("Sampling", said(_sampling)),
        Section("Clipping", said(_clipping)),
        Section("What is assumed", assumed),
        Section("What is not covered", [*said(_diagnostics), *left_out, _ARITHMETIC]),
    ]
    return [section for section in found if section.points]


def in_three_lines(runs: Runs) -> str:
    """Returns the statement's gist: who is protected, what is public, and what may be shared."""
    if not runs:
        return ""
    protected, first = private(runs), runs[0].summary
    subject = first.get("subject") or {"client": "", "label": "the data set's labels"}
    if not protected:
        who = "nobody, as there is no guarantee."
    else:
        whom = "every client" if all(map(_covers_everyone, protected)) else "each training client"
        which = subject["client"] and f", that is {subject['client']},"
        epsilon, delta = (max(values_of(protected, name)) for name in ("epsilon", "delta"))
        runs_named = " in each private run" * (len(runs) > 1)
        if len(protected) > 1 and (total := together(runs).epsilon) is not None:
            runs_named += f", and ε = {format_epsilon(total)} in those together"
        budget = f"ε = {format_epsilon(epsilon)} and δ = {format_delta(delta)}"
        who = f"{whom}{which} at {budget}{runs_named}."
    labels = dict.fromkeys(run.summary.get("subject", subject)["label"] for run in runs)
    made = _made_by(runs[0]) if len(runs) == 1 else _version(runs[0])
    return "\n".join(
        [
            f"Protected: {who} The model predicts {', or '.join(labels)}.",
            f"Public: {'; '.join(dict.fromkeys(what for run in runs for what in _public(run)))}.",
            f"Share: {_shareable(runs)} {made or ''}".rstrip(),
        ]
    )


def as_text(runs: Runs) -> str:
    blocks = [
        "\n".join([title, *map(_bullet, points)])
        for title, points in [Section("Read this first", alerts(runs)), *sections(runs)]
        if points
    ]
    return "\n\n".join(blocks) or "No run has results, so there is nothing to state."


def _bullet(point: str) -> str:
    return textwrap.fill(
        point, 88, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False
    )


def _said_of(runs: Runs, among: Runs, say: Saying) -> list[str]:
    """Returns each distinct sentence once, naming its runs unless it is true of all `among`."""
    subjects: dict[str, list[RunRecord]] = {}
    for run in runs:
        if sentence := say(run):
            subjects.setdefault(sentence, []).append(run)
    protected = private(among)

    def attributed(sentence: str, some: list[RunRecord]) -> str:
        if len(some) == len(among):
            return sentence
        names = [f"“{group.label}”" for group in by_label(some)]
        if len(names) == 1:
            return f"{names[0]}: {sentence}"
        whom = "every private run" if some == protected else ", ".join(names)
        return f"{sentence} This applies to {whom}."

    return [attributed(sentence, some) for sentence, some in subjects.items()]


def _all_said(runs: Runs, among: Runs, sayings: Iterable[Saying]) -> list[str]:
    return [point for say in sayings for point in _said_of(runs, among, say)]


def _about(run: RunRecord) -> str:
    label = run.summary.get("subject", {}).get("label")
    return f"The data is {run.summary['data']!r}." + (
        f" The model predicts {label}." if label else ""
    )


def _version(run: RunRecord) -> str | None:
    return f"Made by tff_clientdp {run.summary['version']}." if "version" in run.summary else None


def _made_by(run: RunRecord) -> str | None:
    hashes = run.summary.get("model_sha256", {})
    named = " and ".join(f"of {name} is {digest}" for name, digest in hashes.items())
    return f"{_version(run)} The SHA-256 {named}." if hashes else _version(run)


def _client(run: RunRecord) -> str | None:
    subject = run.summary.get("subject")
    return f"A client is {subject['client']}." if subject else None


def _covers_everyone(run: RunRecord) -> bool:
    declared = run.summary.get("subject", {}).get("declared", [])
    return bool(run.summary.get("protects_everyone")) or "the test data" in declared


def _public(run: RunRecord) -> list[str]:
    summary = run.summary
    if "subject" not in summary:
        return ["the settings", *["the test data"] * (not summary.get("protects_everyone"))]
    population, is_counted = summary["settings"].get("population"), summary["plan"]["is_counted"]
    return [
        "the settings",
        "the data's name and header",
        *summary["subject"]["declared"],
        *[f"the population of {population or 0:,}"] * bool(population),
        *["the number of clients"] * (not (population or is_counted)),
        *["the held-out clients"] * (not _covers_everyone(run) and summary["epsilon"] is not None),
    ]


def _declared(run: RunRecord) -> str:
    return f"These are taken as public, and are outside ε: {'; '.join(_public(run))}."


def _shareable(runs: Runs) -> str:
    if len(private(runs)) < len(runs):
        if any("subject" in run.summary for run in runs):
            return "No file is safe to share, as a run without a guarantee is among the results."
        return "A run without a guarantee reveals its data, so share it only if that is public."
    if any(_diagnostics(run) for run in runs):
        return "Only summary.json and the model's files. The other files hold diagnostics."
    return "Every file in the folder, once each private/ in it is deleted."


def _two_sites(run: RunRecord) -> str | None:
    """Twice the sensitivity is four times the cost."""
    if "sites" not in run.summary:
        return None
    delta = run.summary["delta"]
    separation = 2.00001 * math.sqrt(capacity(run.summary["epsilon"] or 1e-3, delta))
    return (
        "That is for someone whose records are all at one site. Someone with records at two has "
        f"ε = {format_epsilon(float(epsilon_between(separation, delta)))} at the same δ."
    )


def _of_sites(run: RunRecord) -> str | None:
    if "sites" not in run.summary:
        return None
    return (
        "How long a site takes to reply, which hints at its size and at records on which "
        "the model fails, and whether it joins at all. A "
        "dishonest site can spoil the model and the scores unnoticed. A site that is restored from "
        "an old backup has forgotten what it sent, and may give its own sums away."
    )


def _extension(run: RunRecord) -> str | None:
    if not run.summary.get("plan", {}).get("is_extended"):
        return None
    return (
        "The run was extended. ε counts every release from its start, and takes the whole "
        "schedule as fixed beforehand. Deciding to extend by the results is not covered."
    )


def _ancestors(run: RunRecord) -> str | None:
    if not (ancestors := run.summary.get("started_from")):
        return None
    earlier = "; ".join(
        f"ε = {format_epsilon(each['epsilon'])}, model {each['model_sha256'][:12]}"
        for each in ancestors
    )
    return (
        f"The encoding and the first weights come from earlier runs ({earlier}). ε counts those "
        f"and this run's own ε = {format_epsilon(run.summary['own_epsilon'])} together, for "
        "someone who is one client in each. It needs all that they assume, and takes every run's "
        "budget as fixed beforehand. A budget file covers deciding afterwards."
    )


def _ledgers(protected: Runs, among: Runs) -> list[str]:
    def entry(number: int, run: RunRecord) -> str | None:
        if not (ledger := run.summary.get("ledger", [])) or number > len(ledger):
            return None
        if number == len(ledger):
            earlier = ", with the earlier runs" * ("started_from" in run.summary)
            return (
                f"In all{earlier}: {guarantee([run])}. That is less than the sum of these lines. "
                "Gaussian releases combine more cheaply than by adding their ε, and groups that "
                "share no client don't add up."
            )
        each = ledger[number]
        cost = f"ε = {format_epsilon(each['epsilon'])} at δ = {format_delta(each['delta'])} alone"
        return (
            f"{each['release'][:1].upper()}{each['release'][1:]}, from {each['clients']}: {cost}."
        )

    longest = max(len(run.summary.get("ledger", [])) for run in protected)
    sayings = (functools.partial(entry, number) for number in range(longest + 1))
    return _all_said(protected, among, sayings)


def _search(run: RunRecord) -> str | None:
    if not (search := run.summary.get("selection")):
        return None
    return (
        f"This is the best of a random number of runs, {search['expected_runs']:g} on average, "
        f"each with one of {len(search['grid']):,} settings drawn at random. ε covers that whole "
        "search and the choice (Papernot and Steinke, arXiv 2110.03620). The run's own "
        f"ε = {format_epsilon(run.summary['training_epsilon'])} would hold only if it had been "
        "the only one."
    )


def _search_secrecy(run: RunRecord) -> str | None:
    if "selection" not in run.summary:
        return None
    return (
        "The other runs stay secret, as does whatever tells their number: how long the search "
        "took, and how often any client was asked to train."
    )


def _together(runs: Runs) -> list[str]:
    points = together_in_words(runs)
    if len(private(runs)) > 1 and together(runs).epsilon is not None:
        points.append(
            "The combined ε is for someone who is at most one client in each run, and in no "
            "run's test data. It needs all that each run assumes. It covers choosing among "
            "these runs, but takes their settings as fixed before any result was seen."
        )
    return points


def _trust(run: RunRecord) -> str:
    return noise_of(run.summary).sentence.format(**run.summary)


def _secrecy(run: RunRecord) -> str:
    if "selection" in run.summary or run.summary.get("plan", {}).get("is_counted"):
        # Even under turns, as a list of who joined would count the runs, or name the clients.
        return "Who joined each round stays secret, and doesn't depend on anyone's records."
    return participation_named(run.summary["sampling"]).secrecy


def _test_data(run: RunRecord) -> str | None:
    return None if run.summary.get("protects_everyone") else _UNPROTECTED


def _tuning(run: RunRecord) -> str:
    if "selection" in run.summary:
        return "Choosing the grid by results on these clients, and any further search or run."
    return _TUNING


def _failures(run: RunRecord) -> str:
    is_lenient = run.summary.get("protects_everyone") or run.summary.get("plan", {}).get(
        "is_counted"
    )
    return _TERMINAL if is_lenient else _FAILURES


def _no_guarantee(run: RunRecord) -> str | None:
    summary = run.summary
    if summary["epsilon"] is not None:
        return None
    if summary["nominal_epsilon"] is None:
        return why_no_guarantee(summary)
    as_if = participation_named(summary["sampling"]).nominal_note
    return f"{why_no_guarantee(summary)} The nominal ε is {nominal_epsilon(summary)}{as_if}."


def _seeded(run: RunRecord) -> str | None:
    if not any(each["seeded"] for each in [run.summary, *run.summary.get("started_from", [])]):
        return None
    return (
        "A seed was set, and a seeded run is only as private as its seed is secret. Whoever knows "
        "or guesses it can subtract the noise. Train without a seed any model that you publish."
    )


def _weak_delta(run: RunRecord) -> str | None:
    if run.summary["delta"] < 1 / run.summary["clients"]:
        return None
    return (
        "δ is not below one over the number of clients. Publishing one random client's records "
        "in full would meet such a δ."
    )


def _weak_epsilon(run: RunRecord) -> str | None:
    weak = (run.summary["epsilon"] or 0) > LARGE_EPSILON
    return f"ε is above {LARGE_EPSILON}, which promises almost nothing." if weak else None


def _unfinished(run: RunRecord) -> str | None:
    if is_finished(run):
        return None
    done, planned = run.summary["rounds"], counted(run.summary["planned_rounds"], "round")
    is_fixed = run.summary["epsilon"] is None or "ledger" in run.summary
    grows = "" if is_fixed else ", and ε will grow if it goes on"
    return f"Unfinished, at {done:,} of {planned}. Its figures are for those rounds only{grows}."


def _unit(run: RunRecord) -> str:
    summary = run.summary
    is_counted = summary.get("plan", {}).get("is_counted", summary.get("protects_everyone"))
    if is_counted and not summary["settings"].get("population"):
        return (
            "Every client in the data, with all of their records. The guarantee hides whether "
            "that client is in the data at all. The number of clients shown here is noised."
        )
    # The other releases bound a client's records against none, and not against any others.
    hidden = participation_named("poisson" if "ledger" in summary else summary["sampling"]).hides
    listed = "It doesn't hide the number of slots, and so not whether a client is on the list."
    if summary["settings"].get("population"):
        listed = (
            "An unused slot counts as a client with none, so it also hides who is on the list, "
            "though not from whoever sees who joins the rounds."
        )
    slots = counted(summary["clients"], "public slot")
    return (
        f"Each whole client, with all of their records, among {slots}. "
        f"The guarantee hides {hidden}. {listed}"
    )


def _guarantees(runs: Runs) -> list[str]:
    protected = private(runs)
    points = _said_of(protected, runs, lambda run: f"{guarantee([run])}.")
    points += [
        "This is (ε, δ) differential privacy. Change one client in that way, and the probability "
        "of any outcome is at most e^ε times what it was, plus δ, whatever else an observer "
        "knows. Smaller values are stronger. Both are rounded up here.",
        "It covers a private run's model after every round, its clip norms and signal-to-noise "
        "figures, every release in its ledger, and anything computed from them.",
    ]
    if len(runs) > 1:
        points.append(
            "Each ε is for that one model. Publishing several runs on the same clients, or "
            "their figures, spends more than any one ε."
        )
    return points


def _sampling(run: RunRecord) -> str:
    cohort, clients = run.summary["clients_per_round"], run.summary["clients"]
    rates = [m / clients for m in (cohort if isinstance(cohort, list) else [cohort])]
    return participation_named(run.summary["sampling"]).sentence.format(
        cohort=f"{format_number(cohort)} of the {counted(clients, 'slot')}",
        rate=format_number(rates),
        **run.summary,
    )


def _clipping(run: RunRecord) -> str:
    return kind_named(run.summary["clipping"]).sentence


def _diagnostics(run: RunRecord) -> str | None:
    if not run.rounds.columns.isin(DIAGNOSTICS).any():
        return None
    return (
        "The diagnostics marked “not private”, here and in rounds.csv. They are exact facts "
        "about the clients, with no noise."
    )
