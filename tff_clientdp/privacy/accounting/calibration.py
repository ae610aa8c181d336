"""Turns two of rounds, noise and ε into a plan. The search for the third never overshoots."""

import math
from collections.abc import Callable
from dataclasses import replace
from decimal import Context, Decimal
from typing import Unpack

from scipy.optimize import brentq
from tqdm import tqdm

from tff_clientdp.errors import InputError, check_count, check_number
from tff_clientdp.privacy.accounting.spending import check_accountant, spent
from tff_clientdp.privacy.clipping import AdaptiveClipping, Clipping
from tff_clientdp.privacy.mechanisms import USUAL_SAMPLING, Choices, parts_of
from tff_clientdp.privacy.mechanisms.gaussian import IndependentNoise
from tff_clientdp.privacy.participation import Participation
from tff_clientdp.privacy.plan import Allowance, Plan
from tff_clientdp.privacy.schedules import MAX_ROUNDS, Schedule, as_schedule

_DEFAULT_CLIPPING = AdaptiveClipping()
# A dearer form of the noise must lower it by this factor.
_WORTH_IT = 0.99


def make_plan(
    *,
    clients: int | None = None,
    clients_per_round: Schedule | None = None,
    sampling_rate: Schedule | None = None,
    rounds: int | None = None,
    noise_multiplier: Schedule | None = None,
    epsilon: float | None = None,
    delta: float,
    sampling: str = USUAL_SAMPLING,
    clipping: Clipping = _DEFAULT_CLIPPING,
    accountant: str = "pld",
    done: Plan | None = None,
    allowances: tuple[Allowance, ...] = (),
    names_delta: float = 0.0,
    **choices: Unpack[Choices],
) -> Plan:
    """Returns a plan that never spends more than `epsilon`.

    Two of `rounds`, `noise_multiplier` and `epsilon` give the third. With all three, the plan
    stops at whichever limit comes first. A schedule's length stands in for `rounds`.

    Args:
        clients: May be None with a `sampling_rate` under Poisson sampling; see `Plan.clients`.
        clients_per_round: Give this or `sampling_rate`.
        sampling_rate: Under fixed sampling it is rounded to a whole cohort.
        clipping: If it bounds nothing there is no noise, and `epsilon` is ignored.
        done: The rounds that a resumed run has spent. The result starts with them, and `rounds`,
            `epsilon` and schedules all count from the run's first round.
        allowances: The run's other releases, which with `names_delta` are inside the budget too.

    >>> make_plan(clients=100, clients_per_round=30, noise_multiplier=1, epsilon=8, delta=1e-3,
    ...           accountant="rdp").rounds
    21
    """
    parts = parts_of(sampling, choices)
    parts.refuse_unused()
    if clients_per_round is sampling_rate is None and "min_separation" in parts.choices:
        sampling_rate = 1 / check_count("min_separation", parts.choices["min_separation"])
        if clients is not None:
            sampling_rate = parts.participation.usual_cohort(parts.choices, clients, 1) / clients
    population, cohorts = _cohorts(clients, clients_per_round, sampling_rate, parts.participation)
    rate = check_number("clients_per_round", max(cohorts), above=0) / population
    participation = parts.participation.arranged(parts.choices, rate)
    if not clipping.bounds_updates:
        noise_multiplier, epsilon = 0.0, None
    if epsilon is not None:
        epsilon = check_number("epsilon", epsilon, above=0)
    # Where the noise is to be calibrated, 1 holds its place.
    noises = as_schedule("noise_multiplier", 1 if noise_multiplier is None else noise_multiplier)
    cohort_name = "clients_per_round" if sampling_rate is None else "sampling_rate"
    rounds = _round_limit(rounds, {cohort_name: cohorts, "noise_multiplier": noises})
    if not clipping.bounds_updates and rounds is None:
        raise InputError("Give rounds: without clipping there is no budget to stop at.")
    if sum(given is None for given in (rounds, noise_multiplier, epsilon)) > 1:
        raise InputError("Give two of rounds, noise_multiplier and epsilon; the third follows.")

    length = rounds or MAX_ROUNDS
    cohorts, noises = _stretch(cohorts, length), _stretch(noises, length)
    noise = parts.noise if clipping.bounds_updates else IndependentNoise()
    parts.noise.check_sampling(participation)
    plan = Plan(population, cohorts, noises, delta, participation, clipping, accountant, noise)
    plan = replace(plan, allowances=allowances, names_delta=names_delta)
    if clipping.bounds_updates:
        plan.check_proof()

    def settled(plan: Plan) -> Plan:
        kept_rounds = 0
        if done is not None:
            plan, kept_rounds = _after(done, plan), done.rounds
        if epsilon is not None and noise_multiplier is None:
            return _calibrated(plan, epsilon, kept_rounds)
        if epsilon is not None:
            return _stopped_at_budget(plan, epsilon, kept_rounds, open_ended=rounds is None)
        return plan

    plan = settled(plan) if noise.is_fitted else _fitted(plan, settled, epsilon)
    check_accountant(plan)
    return plan


def _cohorts(
    clients: int | None,
    clients_per_round: Schedule | None,
    sampling_rate: Schedule | None,
    participation: Participation,
) -> tuple[int, tuple[float, ...]]:
    """Returns the population and the schedule of cohort sizes."""
    if clients is None and (clients_per_round is not None or participation.needs_population):
        needy = "clients_per_round" if sampling_rate is None else f"{participation.name} sampling"
        raise InputError(f"{needy} needs clients, the size of the population.")
    population = 1 if clients is None else check_count("clients", clients)
    if clients_per_round is not None and sampling_rate is None:
        return population, as_schedule("clients_per_round", clients_per_round)
    if sampling_rate is None or clients_per_round is not None:
        raise InputError(
            "Give exactly one of --clients-per-round and --sampling-rate (clients_per_round= or "
            "sampling_rate=). A table trains with a sampling rate of 1 by default."
        )
    rates = as_schedule("sampling_rate", sampling_rate)
    for rate in (min(rates), max(rates)):
        check_number("sampling_rate", rate, above=0, at_most=1)
    return population, tuple(participation.cohort_at(rate, population) for rate in rates)


def _round_limit(rounds: int | None, schedules: dict[str, tuple[float, ...]]) -> int | None:
    lengths = {name: len(values) for name, values in schedules.items() if len(values) > 1}
    if rounds is None:
        if len(set(lengths.values())) > 1:
            listed = " and ".join(f"{name} has {length:,}" for name, length in lengths.items())
            raise InputError(f"Schedules need the same number of rounds, but {listed}.")
        return max(lengths.values(), default=None)
    rounds = check_count("rounds", rounds, at_most=MAX_ROUNDS)
    for name, length in lengths.items():
        if length < rounds:
            raise InputError(
                f"{name} has {length:,} values, too few for {rounds:,} rounds. "
                "Give one value, or one for each round."
            )
    return rounds


def _stretch(schedule: tuple[float, ...], rounds: int) -> tuple[float, ...]:
    return schedule * rounds if len(schedule) == 1 else schedule[:rounds]


def _after(done: Plan, plan: Plan) -> Plan:
    """Puts the rounds already spent in the place of the plan's first ones."""
    for name, before, now in (
        ("clients", done.clients, plan.clients),
        ("participation", done.participation.name, plan.participation.name),
        ("turns", done.participation, plan.participation),
        ("noise", done.noise, plan.noise),
        ("clipping", done.clipping.name, plan.clipping.name),
    ):
        if before != now:
            raise InputError(f"A resumed run must keep its {name}: it was {before}, not {now}.")
    if plan.rounds < done.rounds:
        raise InputError(
            f"rounds must be at least the {done.rounds:,} already done, not {plan.rounds:,}."
        )
    return replace(
        plan,
        clients_per_round=done.clients_per_round + plan.clients_per_round[done.rounds :],
        noise_multipliers=done.noise_multipliers + plan.noise_multipliers[done.rounds :],
    )


def _calibrated(plan: Plan, epsilon: float, kept_rounds: int) -> Plan:
    so_far = spent(plan.first(kept_rounds)).epsilon
    if kept_rounds == plan.rounds and so_far <= epsilon:
        return plan
    if so_far >= epsilon:
        raise _already_spent(plan, epsilon, kept_rounds)
    if kept_rounds and plan.noise.is_steady:
        return _with_first_noise(plan, epsilon)
    if len(set(plan.noise_multipliers[:kept_rounds])) == 1:
        # A run resumed with its first settings goes on as if it had never stopped.
        unbroken = with_least_noise(plan, epsilon)
        if unbroken.noise_multipliers[0] == plan.noise_multipliers[0]:
            return unbroken
    return with_least_noise(plan, epsilon, kept_rounds)


def _with_first_noise(plan: Plan, epsilon: float) -> Plan:
    plan = replace(plan, noise_multipliers=plan.noise_multipliers[:1] * plan.rounds)
    if spent(plan).epsilon > epsilon:
        raise InputError(
            f"With {plan.noise.title} a run keeps its noise_multiplier, so {plan.rounds:,} rounds "
            f"would spend {spent(plan).epsilon:.4g}. Raise epsilon, or leave it out."
        )
    return plan


def _fitted(blank: Plan, settled: Callable[[Plan], Plan], epsilon: float | None) -> Plan:
    """Gives the plan the form of its noise that leaves the least in the running sum.

    `blank` has independent noise in that form's place, and `settled` meets the budget.
    """
    rate, rounds = blank.clients_per_round[0] / blank.clients, blank.rounds
    plan = settled(blank) if epsilon is None else blank
    if rounds == MAX_ROUNDS and epsilon is not None:
        plan = blank.first(max(most_rounds(blank, epsilon), 1))
    budget = spent(plan).epsilon if epsilon is None else epsilon
    # Where the budget ends a plan, its rounds depend on the noise, which depends on the rounds.
    for _ in range(3):
        forms = list(blank.noise.fittings(blank.participation, plan.rounds, rate))
        options = [replace(blank, participation=turns, noise=noise) for turns, noise in forms]
        best, least = options[0], math.inf
        for option in options if len(options) > 1 and 0 < budget < math.inf else []:
            noise = with_least_noise(option.first(plan.rounds), budget).running_sum_noise
            if noise > _WORTH_IT * least:
                break
            best, least = option, noise
        fitted_for, plan = plan.rounds, settled(best)
        if fitted_for == plan.rounds == rounds:
            return plan
        if fitted_for == plan.rounds:
            break
    longest = _longest_with_own_matrix(best, budget, plan.rounds)
    # This refuses a budget that allows no round, or that never ends.
    settled(replace(blank, participation=longest.participation, noise=longest.noise))
    return longest


def _stopped_at_budget(plan: Plan, epsilon: float, kept_rounds: int, *, open_ended: bool) -> Plan:
    allowed = most_rounds(plan, epsilon)
    if allowed == plan.rounds and open_ended:
        raise InputError(
            f"epsilon = {epsilon:g} lasts beyond the limit of {MAX_ROUNDS:,} rounds. "
            "Give rounds, or lower noise_multiplier."
        )
    if allowed == plan.rounds or allowed > kept_rounds:
        return plan.first(allowed)
    if kept_rounds > 0:
        raise _already_spent(plan, epsilon, kept_rounds)
    raise InputError(
        f"epsilon = {epsilon:g} allows not even one round, which would spend "
        f"{spent(plan.first(1)).epsilon:.4g}. Raise epsilon or noise_multiplier, or sample "
        "fewer clients."
    )


def _already_spent(plan: Plan, epsilon: float, kept_rounds: int) -> InputError:
    return InputError(
        f"The budget of epsilon = {epsilon:g} is already spent: the {kept_rounds:,} rounds done "
        f"took {spent(plan.first(kept_rounds)).epsilon:.4g}, and no further round fits. "
        "Raise epsilon to go on."
    )


def _longest_with_own_matrix(whole: Plan, epsilon: float, guess: int) -> Plan:
    """Cuts `whole` where it is within `epsilon` and one more round isn't, but not below one round.

    Each length gets the matrix that is fitted for it, since whoever asks for those rounds later
    gets that one too. The settings that were chosen, such as the bands, stay.
    """
    unfitted = whole.noise.chosen(whole.noise.facts())
    rate = whole.clients_per_round[0] / whole.clients

    def fitted_for(rounds: int) -> Plan:
        turns, noise = next(unfitted.fittings(whole.participation, rounds, rate))
        return replace(whole.first(rounds), participation=turns, noise=noise)

    # Each fit takes a while, so the steps start small, and double until they pass the answer.
    within, beyond, step = 0, whole.rounds + 1, 1
    while beyond - within > 1:
        if spent(fitted_for(guess)).epsilon <= epsilon:
            within, guess = guess, guess + step
        else:
            beyond, guess = guess, guess - step
        step *= 2
        if not within < guess < beyond:
            guess = (within + beyond) // 2
    return fitted_for(max(within, 1))


_LEAST_NOISE, _MOST_NOISE = 0.01, 1e5
_FOUR_DIGITS = Context(prec=4)
_USUAL_SLOPE, _MOST_SECANTS = -1.7, 12


def most_rounds(plan: Plan, epsilon: float) -> int:
    """Returns how many of the plan's rounds stay within `epsilon`, which may be none."""

    def cost(rounds: float) -> float:
        return spent(plan.first(round(rounds))).epsilon

    rounds = min(math.ceil(_crossing(cost, epsilon, 1, plan.rounds)), plan.rounds)
    while rounds and cost(rounds) > epsilon:
        rounds -= 1
    return rounds


def with_least_noise(plan: Plan, epsilon: float, kept_rounds: int = 0) -> Plan:
    """Gives the rounds after `kept_rounds` the least noise at which all of them meet `epsilon`."""

    def noised(noise: float | Decimal) -> Plan:
        new = (float(f"{noise:.4g}"),) * (plan.rounds - kept_rounds)
        return replace(plan, noise_multipliers=plan.noise_multipliers[:kept_rounds] + new)

    def cost(noise: float | Decimal) -> float:
        return spent(noised(noise)).epsilon

    if cost(_MOST_NOISE) > epsilon:
        raise InputError(
            f"No noise multiplier up to {_MOST_NOISE:,.0f} reaches epsilon = {epsilon:g} by the "
            f"{plan.accountant} accountant. Raise epsilon or delta."
        )
    return noised(_least_within(cost, epsilon))


def _least_within(cost: Callable[[Decimal], float], budget: float) -> Decimal:
    """Returns the least noise of four digits that keeps to the budget, as the most noise does.

    Each cost may take a second. On log axes it is nearly a line, so secants need few of them.
    """
    beyond, within = _FOUR_DIGITS.next_minus(Decimal(str(_LEAST_NOISE))), Decimal(_MOST_NOISE)
    last: tuple[float, float] | None = None
    guess, tries = 1.0, 0
    with tqdm(desc="Calibrating the noise", unit=" tries", delay=2, leave=False) as progress:
        while (lowest := _FOUR_DIGITS.next_plus(beyond)) < within:
            noise = min(max(Decimal(f"{guess:.4g}"), lowest), _FOUR_DIGITS.next_minus(within))
            found = cost(noise)
            beyond, within = (beyond, noise) if found <= budget else (noise, within)
            x, y = math.log(noise), math.log(min(max(found / budget, 1e-9), 1e9))
            slope = (y - last[1]) / (x - last[0]) if last else _USUAL_SLOPE
            low, high, last = math.log(beyond), math.log(within), (x, y)
            step = x - y / slope if slope < 0 else math.inf
            # Halving ends the search where the cost is no line.
            is_sound = low - 1e-3 < step < high + 1e-3 and tries < _MOST_SECANTS
            guess = math.exp(step if is_sound else (low + high) / 2)
            tries += 1
            progress.update()
    return within


def _crossing(cost: Callable[[float], float], budget: float, cheap: float, dear: float) -> float:
    """Returns where `cost` passes `budget`, or the nearer end. On log axes it is nearly a line."""

    def excess(logarithm: float) -> float:
        return math.log(min(max(cost(math.exp(logarithm)) / budget, 1e-3), 1e3))

    if cost(cheap) >= budget:
        return cheap
    if cost(dear) <= budget:
        return dear
    return math.exp(brentq(excess, math.log(cheap), math.log(dear), xtol=4e-6))
