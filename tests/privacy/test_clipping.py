"""The rules' own mathematics, in NumPy, and how settings take them."""

import dataclasses
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tff_clientdp as cdp
from tff_clientdp.privacy.clipping import Released
from tff_clientdp.privacy.mechanisms.gaussian import IndependentNoise
from tff_clientdp.runs.defaults import warn_of_unused, with_defaults

split = IndependentNoise().split


@settings(derandomize=True, database=None, deadline=None)
@given(noise=st.floats(1e-3, 1e4), cohort=st.floats(0.01, 1e7), bound=st.floats(1e-3, 100))
def test_both_releases_together_cost_the_noise_multiplier(noise, cohort, bound):
    updates, count = split(noise, cohort, bound)
    # One client at both bounds, in units of the noise, is as far as one Gaussian of z allows.
    assert math.hypot(1 / updates, bound / count) == pytest.approx(1 / noise, rel=1e-12)
    assert noise <= updates <= 1.021 * noise


def test_a_large_cohort_gets_the_published_count_noise():
    assert split(1.0, 100, 0.5) == pytest.approx((1.00504, 5), abs=1e-5)


def test_without_a_count_or_without_noise_there_is_nothing_to_share():
    assert (split(1.5, 100, 0), split(0, 100, 0.5)) == ((1.5, 0), (0, 0))


@pytest.mark.parametrize("norm", [0, -1, 1e-25, 1e25, math.nan, math.inf])
def test_an_unusable_clip_norm_is_refused(norm):
    for rule in (
        cdp.FixedClipping,
        cdp.AdaptiveClipping,
        cdp.PerLayerFixedClipping,
        cdp.ScheduledClipping,
    ):
        with pytest.raises(cdp.InputError, match="clip_norm"):
            rule(norm)


def test_each_layer_is_clipped_to_its_own_norm():
    rule = cdp.PerLayerFixedClipping([1, 4])
    scales, _ = rule.at_client(np.array([2.0, 3.0]), Released(0, np.array([1.0, 4.0])), np)
    assert scales.tolist() == [0.5, 1]
    assert cdp.PerLayerFixedClipping(1).first_clip_norm(4) == [0.5] * 4
    with pytest.raises(cdp.InputError, match="2 values, but an update has 3 tensors"):
        rule.first_clip_norm(3)


def test_each_layers_norm_finds_its_own_quantile():
    rule = cdp.PerLayerAdaptiveClipping(target_quantile=0.8)
    norms, clip_norm = np.outer(np.linspace(0, 1, 51), [10, 0.01]), rule.first_clip_norm(2)
    for _ in range(400):
        state = Released(0, np.array(clip_norm))
        votes = [rule.at_client(client, state, np)[1] for client in norms]
        clip_norm = rule.at_server(np.mean(votes, axis=0), state, np)
    assert clip_norm == pytest.approx([8, 0.008], rel=0.03)


def test_a_schedule_keeps_its_last_norm():
    rule = cdp.ScheduledClipping([3, 2, 1])
    later = [rule.at_server(None, Released(done, None), np) for done in range(4)]
    assert [rule.first_clip_norm(1), *later] == [3, 2, 1, 1, 1]


def test_a_list_of_norms_under_another_rule_names_the_rules_that_take_one():
    with pytest.raises(cdp.InputError, match="needs scheduled clipping"):
        _ = with_defaults(cdp.Settings(clip_norm=[1, 2]), 10).rule


def test_a_rule_beside_a_setting_wins_with_a_warning(recwarn):
    given_as_rule = cdp.Settings(clipping=cdp.FixedClipping(0.5))
    assert dataclasses.replace(given_as_rule, clip_norm=2).clip_norm == 2
    assert not recwarn
    with pytest.warns(UserWarning, match=r"clip_norm=2\.0 gives way to the 0\.5"):
        assert cdp.Settings(clip_norm=2, clipping=cdp.FixedClipping(0.5)).clip_norm == 0.5


def test_a_setting_that_no_rule_uses_draws_a_warning(recwarn):
    fixed = cdp.Settings(clipping="fixed", target_quantile=0.9)
    warn_of_unused([fixed, dataclasses.replace(fixed, clipping="adaptive")])
    assert not recwarn
    with pytest.warns(UserWarning, match="Clipping fixed doesn't use target_quantile"):
        warn_of_unused([fixed])
    with pytest.warns(UserWarning, match="Clipping none doesn't use epsilon"):
        warn_of_unused([cdp.Settings(clipping="none", epsilon=1)])


def test_a_subclass_of_a_rule_is_honoured(blobs, train):
    class Tight(cdp.FixedClipping):
        pass

    class Halving(cdp.FixedClipping):
        def at_server(self, means, released, xp):
            return released.clip_norm / 2

    assert cdp.Settings(clipping=Tight(0.01)) == cdp.Settings(clipping="fixed", clip_norm=0.01)
    record, _ = train(blobs, clipping=Halving(4), rounds=3, noise_multiplier=1)
    assert record.rounds["clip_norm"].tolist() == [4, 2, 1]
    assert record.summary["epsilon"] == cdp.epsilon(1, 19 / 40, 3)


def test_a_rule_from_a_file_resumes_until_it_is_edited(blobs, train, tmp_path):
    file, out = tmp_path / "rules.py", tmp_path / "run"
    file.write_text(
        "import tff_clientdp as cdp\n"
        "class Growing(cdp.ClippingRule):\n"
        "    def at_server(self, means, released, xp):\n"
        "        return released.clip_norm * 3\n"
    )
    plan = {"clipping": f"{file}:Growing", "noise_multiplier": 1}
    train(blobs, out, rounds=2, **plan)
    assert train(blobs, out, rounds=3, **plan)[0].rounds["clip_norm"].tolist() == [1, 3, 9]
    assert "the user's own rule" in cdp.load_results(out).statement
    file.write_text(file.read_text().replace("* 3", "* 4"))
    with pytest.raises(cdp.InputError, match="clipping_rule: was Growing"):
        train(blobs, out, rounds=4, **plan)
