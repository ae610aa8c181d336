"""Which runs make up a comparison or a sweep."""

import dataclasses
import functools
import inspect
import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

from tff_clientdp.data.sources import Loaded, load_data
from tff_clientdp.errors import InputError
from tff_clientdp.models import spec_of
from tff_clientdp.models.spec import ADAPTIVE_RATES
from tff_clientdp.privacy.clipping import Clipping
from tff_clientdp.runs.defaults import model_for, plan_for, with_defaults
from tff_clientdp.runs.settings import Settings
from tff_clientdp.studies.batch import Job, folder_name

DEFAULT_CLIP_NORMS = (0.01, 0.1, 1.0, 10.0)
MAX_SETTINGS = 10_000
_, *DATA_OPTIONS = inspect.signature(load_data).parameters


def comparison(settings: Settings, clip_norms: Sequence[float], data: Loaded) -> list[Job]:
    """Returns each fixed clip norm and adaptive clipping, all with one budget."""
    if settings.clipping not in (None, "adaptive"):
        raise InputError(
            "compare runs fixed and adaptive clipping, so clipping can't be "
            f"{settings.clipping}. Give clip_norms to choose the fixed norms."
        )
    norms, rate = _listed("clip_norms", clip_norms), settings.client_learning_rate
    if settings.client_optimizer not in ADAPTIVE_RATES:
        rate = rate or spec_of(model_for(settings, data)).plain_client_rate
    fixed = [
        Job(
            f"fixed {text}",
            replace(settings, clipping="fixed", clip_norm=norm, client_learning_rate=rate),
        )
        for norm, text in zip(norms, _texts("clip_norm", norms), strict=True)
    ]
    return [*fixed, Job("adaptive", replace(settings, clipping="adaptive"))]


def without_privacy(settings: Settings, data: Loaded) -> Job:
    """Returns the run that shows what privacy costs. It takes the others' rounds."""
    clients, adaptive = settings.population or data.clients, replace(settings, clipping="adaptive")
    rounds = plan_for(with_defaults(adaptive, clients), clients).rounds
    return Job("no privacy", replace(settings, clipping="none", rounds=rounds))


def grid(settings: Settings, values: Mapping[str, Sequence[Any]]) -> list[Job]:
    """Returns a run for each combination of `values`, which override `settings`."""
    if not hasattr(values, "items"):
        raise InputError(f'grid must be a dict such as {{"epsilon": [1, 8]}}, not {values!r}.')
    fields = [field.name for field in dataclasses.fields(Settings) if field.name != "seed"]
    axes = {}
    for name, given in values.items():
        if name not in (*fields, *DATA_OPTIONS):
            raise InputError(
                f"A grid can't vary {name!r}. Use repeats for seeds; "
                f"it can vary: {', '.join([*fields, *DATA_OPTIONS])}."
            )
        if not (options := _listed(name, given)):
            raise InputError(f"{name} needs a list of values, not an empty one.")
        axes[name] = list(zip(options, _texts(name, options), strict=True))
    if (count := math.prod(map(len, axes.values()))) > MAX_SETTINGS:
        raise InputError(f"The grid has {count:,} settings; the limit is {MAX_SETTINGS:,}.")
    jobs = []
    for combination in itertools.product(*axes.values()):
        chosen = dict(zip(axes, combination, strict=True))
        label = ", ".join(f"{name}={text}" for name, (_, text) in chosen.items())
        changes = {name: value for name, (value, _) in chosen.items()}
        dealing = tuple((name, changes.pop(name)) for name in DATA_OPTIONS if name in changes)
        jobs.append(Job(label or "run", replace(settings, **changes), dealing))
    return jobs


def _listed(name: str, given: Any) -> list[Any]:
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise InputError(f"{name} needs a list of values, not {given!r}.")
    if len(options := list(itertools.islice(given, MAX_SETTINGS + 1))) > MAX_SETTINGS:
        raise InputError(f"{name} has more values than the limit of {MAX_SETTINGS:,}.")
    return options


def _texts(name: str, options: list[Any]) -> list[str]:
    """Names each value. Only those that would share a folder get a longer name, or a number."""
    texts = [_short(name, each) for each in options]
    for longer in (_in_full, None):
        sharers = Counter(map(folder_name, texts))
        for index, (text, value) in enumerate(zip(texts, options, strict=True)):
            if sharers[folder_name(text)] == 1:
                continue
            if longer:
                texts[index] = longer(text, value)
            elif callable(value) or isinstance(value, str | Clipping):
                texts[index] = f"{text} #{options.index(value) + 1}"
    return texts


def _short(name: str, value: Any) -> str:
    if name in DATA_OPTIONS:
        if not isinstance(value, Hashable):
            raise InputError(f"{name} takes one value in each run, not {value!r}.")
    elif isinstance(value, type) or not dataclasses.is_dataclass(value):
        alone = Settings(**{"model": "mlp", name: value}).as_json()
        value = alone.get("clipping_rule", "").partition(",")[0] or alone[name]
    return f"{value:g}" if isinstance(value, float) else str(value)


def _in_full(text: str, value: Any) -> str:
    if isinstance(value, Real) and not isinstance(value, bool):
        return text if float(text) == value else repr(float(value))
    if isinstance(value, functools.partial):
        text = getattr(value.func, "__name__", text)
        parts = [*(("", each) for each in value.args), *value.keywords.items()]
    else:
        parts = list(getattr(value, "__dict__", {}).items())
    # Anything else could be long, differ at each start, or hold a path.
    shown = [
        f"{key}={each}".lstrip("=")
        for key, each in parts
        if isinstance(each, Real) or (isinstance(each, str) and each.isidentifier())
    ]
    return f"{text}({', '.join(shown)})" if shown else text
