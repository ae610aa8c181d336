"""The privacy statement: what the runs promise, in plain words, and what they don't."""

import functools
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tff_clientdp.privacy.accounting.spending import LARGE_EPSILON
from tff_clientdp.privacy.clipping import kind_named
from tff_clientdp.privacy.noise import noise_named
from tff_clientdp.privacy.participation import PoissonSampling, participation_named
from tff_clientdp.report import together
from tff_clientdp.report.overview import guarantee, nominal_epsilon, why_no_guarantee
from tff_clientdp.report.repeats import by_label, is_finished, private
from tff_clientdp.report.text import counted, format_delta, format_epsilon, format_number
from tff_clientdp.runs.storage.records import DIAGNOSTICS, RunRecord

Runs = Sequence[RunRecord]
Saying = Callable[[RunRecord], str | None]

_PRIVATE_FOLDER = (
    "The run's private/ folder stays secret. It holds a fingerprint of the data and any seed, "
    "from which the noise key follows, so leave it out of anything you share."
)
_UNPROTECTED = "The test data, and whatever the scores reveal about it."
_FAILURES = (
    "Errors and warnings on the terminal, and whether a run fails on a record that can't be read "
    "or trained on. Repeating a run until it succeeds doesn't undo that."
)
_TERMINAL = (
    "Errors and warnings on the terminal, and how long the run took, which the times of its files "
    "show. Repeating a refused run spends again."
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
    left_out = _all_said(protected, protected, [_test_data, _tuning, _failures])
    found = [
        Section("Who is protected", said(_unit)),
        Section("The guarantee", _guarantees(runs)),
        Section("The search", said(_search, _search_secrecy)),
        Section("These runs together", _together(runs)),
        Section("The ledger", _ledgers(protected, runs)),
        Section("Sampling", said(_sampling)),
        Section("Clipping", said(_clipping)),
        Section("What is assumed", assumed),
        Section("What is not covered", [*said(_diagnostics), *left_out, _ARITHMETIC]),
    ]
    return [section for section in found if section.points]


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


def _ledgers(protected: Runs, among: Runs) -> list[str]:
    def entry(number: int, run: RunRecord) -> str | None:
        if not (ledger := run.summary.get("ledger", [])) or number > len(ledger):
            return None
        if number == len(ledger):
            return (
                f"In all: {guarantee([run])}. The releases that touch a client compose, and "
                "groups that share no client don't add up."
            )
        each = ledger[number]
        cost = f"ε = {format_epsilon(each['epsilon'])} at δ = {format_delta(each['delta'])}"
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
    points = together.sentences(runs)
    if len(private(runs)) > 1 and together.together(runs).epsilon is not None:
        points.append(
            "The combined ε is for someone who is at most one client in each run, and in no "
            "run's test data. It needs all that each run assumes. It covers choosing among "
            "these runs, but takes their settings as fixed before any result was seen."
        )
    return points


def _trust(run: RunRecord) -> str:
    summary = run.summary
    kind = noise_named(summary.get("correlation", "none"), summary.get("trust", "central"))
    return kind.sentence.format(**summary)


def _secrecy(run: RunRecord) -> str:
    if "selection" in run.summary:
        # Even where clients take turns, as a list of who joined would count the runs.
        return "Who joined each round stays secret, and doesn't depend on anyone's records."
    return participation_named(run.summary["sampling"]).secrecy


def _test_data(run: RunRecord) -> str | None:
    return None if run.summary.get("protects_everyone") else _UNPROTECTED


def _tuning(run: RunRecord) -> str:
    if "selection" in run.summary:
        return "Choosing the grid by results on these clients, and any further search or run."
    return _TUNING


def _failures(run: RunRecord) -> str:
    is_sealed = run.summary.get("protects_everyone")
    return _TERMINAL if is_sealed else _FAILURES


def _no_guarantee(run: RunRecord) -> str | None:
    summary = run.summary
    if summary["epsilon"] is not None:
        return None
    if summary["nominal_epsilon"] is None:
        return why_no_guarantee(summary)
    is_poisson = participation_named(summary["sampling"]) == PoissonSampling()
    as_if = "" if is_poisson else ", as if sampling were Poisson"
    return f"{why_no_guarantee(summary)} The nominal ε is {nominal_epsilon(summary)}{as_if}."


def _seeded(run: RunRecord) -> str | None:
    if not run.summary["seeded"]:
        return None
    return (
        "A seed was set, and a seeded run is only as private as its seed is secret. Whoever knows "
        "or guesses it can subtract the noise, and its generators are not cryptographic. Train "
        "without a seed any model that you publish."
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
    if summary.get("protects_everyone") and not summary["settings"].get("population"):
        return (
            "Every client in the table, with all of their records. The guarantee hides whether "
            "that client is in the table at all. The number of clients shown here is noised."
        )
    hidden = participation_named(summary["sampling"]).hides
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
        "figures, and anything computed from them.",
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
