"""Learns the task, and then the classes or the target's scale."""

import functools
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from tff_clientdp.data.fitting.kinds import LARGEST_CLASS, Kind
from tff_clientdp.data.fitting.names import token_shares
from tff_clientdp.data.fitting.scales import centre_and_scale, has_long_tail, learn_spreads
from tff_clientdp.data.labels import Labels, check_classes, numbers_first, yes_and_no
from tff_clientdp.data.tables import cells
from tff_clientdp.data.tables.declared import Declared
from tff_clientdp.data.tables.features import Quantity
from tff_clientdp.data.tables.options import Options
from tff_clientdp.data.tables.table import Table, listing, warn
from tff_clientdp.errors import InputError, TooFewClientsError
from tff_clientdp.privacy.allocation import CLASSES, KINDS, TARGET, UNNAMED, Allocation, Share
from tff_clientdp.privacy.statistics import ClientIndex

# A rare outcome may be too rare to publish, but its name follows from the common one's.
_OPPOSITES = (("no", "yes"), ("false", "true"), ("0", "1"), ("n", "y"), ("negative", "positive"))
_VOTES = 128
_MOST_UNNAMED = 0.1
_FEWEST_COUNTS, _TAIL = 6, 0.2
# Below this signal, too few large numbers could be named for them to pass as classes.
_SIGNAL_FOR_NUMBERS = 100


def label_shares(options: Options, declared: Declared) -> dict[Share, float]:
    """Returns the statistics that the label may need."""
    if declared.classes or options.label in declared.scales:
        return {}
    needs: dict[str | None, tuple[Share, ...]] = {
        "classification": (CLASSES, UNNAMED),
        "regression": (TARGET,),
        None: (CLASSES, UNNAMED, TARGET),
    }
    return dict.fromkeys(needs[options.task], 1.0) | ({} if options.task else {KINDS: 2.0})


def learn_labels(
    rows: Table,
    index: ClientIndex,
    allocation: Allocation,
    kind: Kind,
    options: Options,
    declared: Declared,
) -> Labels:
    name = options.label
    if declared.classes:
        return Labels(name, tuple(declared.classes))
    is_open = options.task is None and name not in declared.scales
    if kind.name != "number" or (is_open and kind.are_small):
        held = _published(rows, index, allocation, name)
        if kind.name != "number" or allocation.sums.is_exact or not _tail_off(held):
            return _classes(rows, index, allocation, name, list(held))
    elif is_open and kind.are_whole and allocation.signal_of(CLASSES) > _SIGNAL_FOR_NUMBERS:
        labels = _numbered_classes(rows, index, allocation, name)
        if labels:
            return labels
    target = Quantity(name, kind.reader, kind.notation)
    if name in declared.scales:
        mean, scale = declared.scales[name]
        return Labels(name, target=replace(target, mean=mean, scale=scale))
    readers = {name: functools.partial(target.read, rows)}
    found = learn_spreads(allocation.sums, TARGET.name, allocation.cost(TARGET), index, readers)
    if name not in found and allocation.sums.is_exact:
        raise InputError(f"Regression needs numbers in the test data's column {name!r}.")
    if name not in found:
        raise TooFewClientsError(f"the size of the numbers in the column {name!r}")
    values = found[name].histogram.sample()
    mean, scale = centre_and_scale(values)
    target = replace(target, mean=mean, scale=scale)
    return Labels(name, target=target, has_long_tail=has_long_tail(values))


def _tail_off(held: Mapping[str, float]) -> bool:
    """Whether numbers grow ever rarer, like counts whose larger values the noise has hidden."""
    counts = list(held.values())
    return len(counts) >= _FEWEST_COUNTS and counts[-1] < _TAIL * max(counts[: len(counts) // 2])


def _classes(
    rows: Table, index: ClientIndex, allocation: Allocation, name: str, published: list[str]
) -> Labels:
    classes = _without_gaps(published, allocation)
    classes = _with_opposite(classes[0]) if len(classes) == 1 else classes
    if len(classes) < 2:
        raise TooFewClientsError(f"two classes of the column {name!r}")
    labels = Labels(name, tuple(check_classes(classes)))
    # A pair such as no and yes is nearly always the whole set, so it takes little checking.
    is_pair = tuple(map(cells.category, classes)) in _OPPOSITES
    unnamed, deviation = _unnamed(rows, index, allocation, labels, 0.1 if is_pair else 1)
    if unnamed - 3 * is_pair * deviation > _MOST_UNNAMED:
        # A model could never predict a class that stayed below the threshold.
        raise TooFewClientsError("the classes of many rows")
    return labels


def _numbered_classes(
    rows: Table, index: ClientIndex, allocation: Allocation, name: str
) -> Labels | None:
    """Whole numbers are classes if they are few, or if they count up from 0 or 1."""
    classes = list(_published(rows, index, allocation, name))
    numbers = [numbers_first(each)[0] for each in classes]
    counts_up = numbers[:1] in ([0], [1]) and numbers[-1] - numbers[0] == len(numbers) - 1
    if len(classes) > LARGEST_CLASS:
        task = "classification" if counts_up else "regression"
        warn(f"The labels are many whole numbers, taken as {task}. Set the task to be sure.")
    if len(classes) < 2 or counts_up != (len(classes) > LARGEST_CLASS):
        return None
    labels = Labels(name, tuple(check_classes(classes)))
    unnamed, deviation = _unnamed(rows, index, allocation, labels, 1)
    return labels if unnamed <= 2 * deviation else None


def _published(
    rows: Table, index: ClientIndex, allocation: Allocation, column: str
) -> dict[str, float]:
    """Returns the classes in order, each in its commonest spelling and with its votes."""

    def label(cell: object) -> list[str]:
        return [] if cells.category(cell) in cells.MISSING_LABELS else [cells.spelling(cell)]

    shares, names = token_shares(rows, index, column, label)
    # A client's labels get equal votes, which gives a rare outcome the most.
    counts: Mapping[str, float] = allocation.sums.names(
        CLASSES.name,
        allocation.cost(CLASSES),
        shares.sign(),
        names,
        _VOTES,
        allocation.delta_a_list,
    )
    spellings: dict[str, str] = {}
    for text in sorted(counts, key=lambda text: (-counts[text], text)):
        if (first := spellings.setdefault(cells.category(text), text)) != text:
            warn(
                f"The labels {listing([first, text])} are taken as one class. To keep them "
                "apart, list both among the classes."
            )
    classes = [spellings[key] for key in sorted(spellings, key=numbers_first)]
    return {name: counts[name] for name in yes_and_no(classes, Counter(counts)) or classes}


def _without_gaps(classes: list[str], allocation: Allocation) -> list[str]:
    """A numbered class that noise hid keeps its place, so the others keep their numbers."""
    if allocation.sums.is_exact or len(classes) < 3 or not all(map(str.isdecimal, classes)):
        return classes
    whole = list(map(str, range(int(classes[0]), min(int(classes[-1]), 4 * _VOTES) + 1)))
    return whole if set(classes) <= set(whole) and len(classes) >= 0.7 * len(whole) else classes


def _with_opposite(name: str) -> list[str]:
    for pair in _OPPOSITES:
        for spell in (str.lower, str.capitalize, str.upper):
            if name in (classes := list(map(spell, pair))):
                return classes
    return [name]


def _unnamed(
    rows: Table, index: ClientIndex, allocation: Allocation, labels: Labels, thrift: float
) -> tuple[float, float]:
    """Returns the share of the rows whose label is not among the classes, and its deviation."""
    shares = index.means(labels.are_unknown(rows) * 1.0)[:, None]
    found = allocation.sums.total(UNNAMED.name, thrift * allocation.cost(UNNAMED), shares)
    return found.values[0] / allocation.clients, found.deviation / allocation.clients
