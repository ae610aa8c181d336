"""The mechanisms by name, and the way from the settings that choose one to its parts."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from tff_clientdp.errors import InputError, check_choice
from tff_clientdp.privacy.mechanisms.banded import Banded
from tff_clientdp.privacy.mechanisms.blt import BLT
from tff_clientdp.privacy.mechanisms.distributed import DistributedNoise
from tff_clientdp.privacy.mechanisms.gaussian import IndependentNoise, Noise
from tff_clientdp.privacy.mechanisms.local import LocalNoise
from tff_clientdp.privacy.mechanisms.sites import SiteNoise
from tff_clientdp.privacy.participation import PARTICIPATIONS, Participation, participation_named

# In order of falling trust.
_KINDS: tuple[type[Noise], ...] = (
    IndependentNoise,
    BLT,
    Banded,
    SiteNoise,
    DistributedNoise,
    LocalNoise,
)
NOISES = {(kind.correlation, kind.trust): kind for kind in _KINDS}
CORRELATIONS, TRUSTS = (tuple(dict.fromkeys(names)) for names in zip(*NOISES, strict=True))


def noise_of(choices: Mapping[str, Any]) -> type[Noise]:
    """Returns the kind that `correlation` and `trust` name, in settings or in a summary."""
    correlation, trust = choices.get("correlation", "none"), choices.get("trust", "central")
    correlation = correlation.correlation if isinstance(correlation, Noise) else correlation
    trust = trust.trust if isinstance(trust, Noise) else trust
    check_choice("correlation", correlation, CORRELATIONS)
    check_choice("trust", trust, TRUSTS)
    if (correlation, trust) not in NOISES:
        raise InputError(
            f"No ε is proved for correlation {correlation} with trust {trust}. The nearest that "
            f"have one are correlation {correlation} with trust central, and correlation none "
            f"with trust {trust}."
        )
    return NOISES[correlation, trust]


class Unsaid(str):
    """A default that gives way to whatever the other settings need."""


USUAL_SAMPLING = Unsaid("poisson")


class Choices(TypedDict, total=False):
    """The fields of `Settings` that go with `sampling`. None is as good as absent.

    `correlation` and `trust` also take the noise itself, such as a `BLT`.
    """

    min_separation: int | None
    max_participations: int | None
    correlation: str | Noise | None
    bands: int | None
    trust: str | Noise | None
    bits: int | None
    max_dropouts: int | None
    max_colluders: int | None
    sites: int | None
    noise_filter: Sequence[float] | None


CHOICES = tuple(Choices.__annotations__)
PART_FIELDS = {name for kind in PARTICIPATIONS.values() for name in kind.fields} | {
    name for kind in NOISES.values() for name in kind.fields
}


class Parts(NamedTuple):
    """The participation is still to be `arranged` by `choices`, which hold no None."""

    participation: Participation
    noise: Noise
    choices: dict[str, Any]

    @property
    def unused(self) -> set[str]:
        return self.choices.keys() & PART_FIELDS - {*self.participation.fields, *self.noise.fields}

    def refuse_unused(self) -> None:
        if unknown := self.choices.keys() - {*CHOICES}:
            raise InputError(f"There is no setting named {min(unknown)}.")
        if self.unused:
            raise InputError(
                f"{min(self.unused)} doesn't apply to {self.participation.name} sampling with "
                f"{self.noise.title}. Leave it out, or choose the mechanism that takes it."
            )


def parts_of(sampling: str, choices: Mapping[str, Any]) -> Parts:
    given = {name: value for name, value in choices.items() if value is not None}
    kind = noise_of(given)
    own = [given[name] for name in ("correlation", "trust") if isinstance(given.get(name), Noise)]
    if any(not isinstance(each, kind) for each in own):
        raise InputError("Give a BLT or Banded as correlation, and DistributedNoise as trust.")
    noise = own[0] if own else kind.chosen(given)
    if isinstance(sampling, Unsaid):
        # The noise's own settings, such as bands, go with any of its samplings.
        telling = given.keys() - {*noise.fields}
        taking = [name for name in noise.samplings if telling & {*PARTICIPATIONS[name].fields}]
        sampling = [*taking, *noise.samplings][0]
    participation = participation_named(noise.sampling_for(sampling))
    planned = noise.planned_turns if own or "noise_filter" in given else {}
    if not own or participation.name not in noise.samplings:
        planned = {name: value for name, value in planned.items() if name in noise.fields}
    if "min_separation" in given:
        # The cap was planned for another separation.
        planned.pop("max_participations", None)
    return Parts(participation, noise, planned | given)


def check_as_drawn(sampling: str, choices: Mapping[str, Any]) -> None:
    """For a user who draws the cohorts and gets only a number: nothing may be chosen for them."""
    participation, noise, given = parts_of(sampling, choices)
    if not isinstance(sampling, Unsaid) and participation.name != sampling:
        noise.check_sampling(participation_named(sampling))
    if "bands" in {*noise.fields} & {*participation.fields} and "bands" not in given:
        raise InputError("ε depends on the bands, so give bands. The command calibrate picks them.")
