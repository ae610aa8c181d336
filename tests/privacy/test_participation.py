import numpy as np
import pytest
from scipy import stats

from tff_clientdp.errors import InputError
from tff_clientdp.privacy.participation import (
    PARTICIPATIONS,
    FixedCohorts,
    PoissonSampling,
    poisson_cohort,
)

DRAWS = 4000


def subset_counts(participation, clients, cohort):
    """How often each subset of the clients is drawn, indexed by its bit mask."""
    rng = np.random.default_rng(0)
    masks = [np.sum(2 ** participation.draw(clients, cohort, rng)) for _ in range(DRAWS)]
    return np.bincount(masks, minlength=2**clients)


SIZES = np.array([mask.bit_count() for mask in range(16)])


def test_poisson_clients_join_independently_at_the_planned_rate():
    counts = subset_counts(PoissonSampling(), 4, 1.2)

    def fit(rate):
        return stats.chisquare(counts, DRAWS * rate**SIZES * (1 - rate) ** (4 - SIZES)).pvalue

    assert fit(0.3) > 0.01
    assert fit(0.33) < 1e-4


def test_fixed_cohorts_are_uniform_over_the_subsets_of_their_size():
    counts = subset_counts(FixedCohorts(), 4, 2)
    assert counts[SIZES == 2].sum() == DRAWS
    assert stats.chisquare(counts[SIZES == 2]).pvalue > 0.01
    skewed = DRAWS * np.array([1.2, 1, 1, 1, 1, 0.8]) / 6
    assert stats.chisquare(counts[SIZES == 2], skewed).pvalue < 1e-4


@pytest.mark.parametrize("sampling", ["poisson", "fixed"])
def test_a_population_too_large_for_memory_gives_sorted_distinct_indices(sampling):
    cohort = PARTICIPATIONS[sampling].draw(10**12, 1000, np.random.default_rng(0))
    assert 850 < len(cohort) < 1150
    assert np.all(np.diff(cohort) > 0)


def test_an_empty_cohort_can_still_index():
    cohort = poisson_cohort(10, 1e-12)
    assert np.arange(10)[cohort].size == 0


@pytest.mark.parametrize("container", [list, tuple, np.array])
def test_items_are_drawn_as_their_indices_are(container):
    names = [f"client {index}" for index in range(40)]
    indices = poisson_cohort(40, 10, np.random.default_rng(1))
    drawn = poisson_cohort(container(names), 10, np.random.default_rng(1))
    assert drawn == [names[index] for index in indices]


def test_draws_are_fresh_without_a_generator():
    assert set(poisson_cohort(1000, 100)) != set(poisson_cohort(1000, 100))


@pytest.mark.parametrize(
    ("clients", "cohort"), [(10, 11), (10, 0), ([], 1), (10, np.nan), (2.5, 1)]
)
def test_an_impossible_cohort_is_refused(clients, cohort):
    with pytest.raises(InputError, match="clients"):
        poisson_cohort(clients, cohort)
