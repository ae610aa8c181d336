"""The intervals of noised scores, checked by simulation."""

import numpy as np
import pytest
from scipy import special

from tff_clientdp.evaluation.scores import Means, Output, of_classes, of_values, score_output
from tff_clientdp.privacy.accounting.spending import capacity
from tff_clientdp.privacy.secret import Secret
from tff_clientdp.privacy.statistics import ClientIndex
from tff_clientdp.privacy.sums import ExactSums, NoisedSums

# About what is left for the scores at ε = 1.
COST = 0.7 * capacity(1, 1e-5)


def noised(seed, allowance=COST):
    return NoisedSums(Secret.from_seed(seed), "scores", allowance)


def share_covered(estimates, truth, narrowed=1):
    value, low, high = np.transpose(estimates)
    return np.mean(np.abs(value - truth) <= narrowed * np.maximum(high - value, value - low))


def shown(found, name):
    return [[each[name], *each["intervals"][name]] for each in found if each.get(name) is not None]


@pytest.mark.parametrize("allowance", [0.02, 100], ids=["mostly noise", "mostly sampling"])
def test_an_interval_covers_the_true_mean_and_one_half_as_wide_does_not(allowance):
    rng, estimates = np.random.default_rng(0), []
    for seed in range(300):
        owners = np.arange(500).repeat(rng.integers(1, 9, 500))
        # A client's rows agree, so there are only as many draws as clients.
        values = (rng.random(500) < 0.3)[owners] * 1.0
        sums, units = noised(seed, allowance), np.ones(len(owners))
        means = Means(sums, allowance / 5, ClientIndex(owners), units, cap=4)
        estimates.append(means.of(allowance * 0.8, values, 0, 1).interval())
    assert share_covered(estimates, 0.3) > 0.92 > 0.85 > share_covered(estimates, 0.3, 0.5)


def classified(seed, clients, share=0.05, separation=1.73, sums=None):
    """Scores the best model for two normal classes, whose AUC is Φ(separation / √2)."""
    rng = np.random.default_rng(seed)
    labels = (rng.random(clients) < share).astype(int)
    odds = special.logit(share) + separation * rng.normal(separation * (labels - 0.5))
    ours, theirs = (
        of_classes(labels, np.column_stack([1 - chances, chances]), 1)
        for chances in (special.expit(odds), np.full(clients, share))
    )
    sums, index = sums or noised(seed), ClientIndex(np.arange(clients))
    return score_output(sums, sums.allowance, index, 1, ours, theirs, Output(2, share, share))


def test_the_auc_of_a_rare_outcome_is_near_the_truth_and_covered():
    found, truth = [classified(seed, 3000) for seed in range(100)], special.ndtr(1.73 / 2**0.5)
    estimates = shown(found, "auc")
    assert len(estimates) > 90 and np.mean(np.abs(np.array(estimates)[:, 0] - truth) < 0.1) > 0.85
    assert share_covered(estimates, truth) >= 0.9 > 0.7 > share_covered(estimates, truth - 0.12)
    assert [each["learnt_nothing"] for each in found].count(False) > 95


def test_exact_sums_give_the_auc_of_all_pairs():
    found = classified(0, 50_000, sums=ExactSums())
    assert found["auc"] == pytest.approx(special.ndtr(1.73 / 2**0.5), abs=0.01)


def test_too_few_clients_give_no_figure_and_no_verdict():
    found = [classified(seed, 40) for seed in range(20)]
    assert {each["auc"] for each in found} == {None}
    assert True not in [each["learnt_nothing"] for each in found]


def regressed(seed, errors):
    labels, index = np.zeros(len(errors)), ClientIndex(np.arange(len(errors)))
    ours, theirs = (of_values(labels, each) for each in (errors, 2 * errors))
    return score_output(noised(seed), COST, index, 1, ours, theirs, Output(1))


def test_the_rmse_is_covered():
    rng = np.random.default_rng(0)
    estimates = shown([regressed(seed, rng.normal(0, 0.5, 3000)) for seed in range(100)], "rmse")
    assert len(estimates) > 90
    assert share_covered(estimates, 0.5) >= 0.9 > 0.5 > share_covered(estimates, 0.65)


def test_an_rmse_that_clipping_has_cut_is_named_so():
    rng = np.random.default_rng(0)
    found = [regressed(seed, rng.lognormal(-2, 1.5, 3000)) for seed in range(20)]
    assert not shown(found, "rmse") and len(shown(found, "capped_rmse")) > 10
