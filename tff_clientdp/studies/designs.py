"""Which runs make up a comparison or a sweep."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tff_clientdp.errors import InputError
from tff_clientdp.runs.defaults import plan_for, with_defaults
from tff_clientdp.runs.settings import Settings
from tff_clientdp.studies.batch import Job

DEFAULT_CLIP_NORMS = (0.01, 0.1, 1.0, 10.0)
MAX_SETTINGS = 10_000


def comparison(settings: Settings, clients: int, clip_norms: Sequence[float]) -> list[Job]:
    """Returns no privacy, each fixed clip norm and adaptive clipping, all with one budget."""
    if settings.clipping not in (None, "adaptive"):
        raise InputError(
            "compare runs no clipping, fixed and adaptive clipping, so clipping can't be "
            f"{settings.clipping}. Give clip_norms to choose the fixed norms."
        )
    adaptive = replace(settings, clipping="adaptive")
    rounds = plan_for(with_defaults(adaptive, clients), clients).rounds
    fixed = [replace(settings, clipping="fixed", clip_norm=norm) for norm in clip_norms]
    return [
        Job("no privacy", replace(settings, clipping="none", rounds=rounds)),
        *(Job(f"fixed {each.clip_norm:g}", each) for each in fixed),
        Job("adaptive", adaptive),
    ]


def grid(settings: Settings, values: Mapping[str, Sequence[Any]]) -> list[Job]:
    """Returns a run for each combination of `values`, which override `settings`."""
    fields = [field.name for field in dataclasses.fields(Settings) if field.name != "seed"]
    for name, options in values.items():
        if name not in fields:
            raise InputError(
                f"A grid can't vary {name!r}. Use repeats for seeds; "
                f"the settings are: {', '.join(fields)}."
            )
        if isinstance(options, str) or not hasattr(options, "__len__") or not len(options):
            raise InputError(f"The grid needs a list of values for {name}, not {options!r}.")
    if (count := math.prod(map(len, values.values()))) > MAX_SETTINGS:
        raise InputError(f"The grid has {count:,} settings; the limit is {MAX_SETTINGS:,}.")
    jobs = []
    for combination in itertools.product(*values.values()):
        changes = dict(zip(values, combination, strict=True))
        changed = replace(settings, **changes)
        label = ", ".join(
            f"{name}={_shown(changed, name, value)}" for name, value in changes.items()
        )
        jobs.append(Job(label or "run", changed))
    return jobs


def _shown(settings: Settings, name: str, given: Any) -> str:
    value = given if dataclasses.is_dataclass(given) else settings.as_json()[name]
    return f"{value:g}" if isinstance(value, float) else str(value)
