import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tff_clientdp.errors import InputError
from tff_clientdp.privacy.clipping import (
    AdaptiveClipping,
    FixedClipping,
    MedianClipping,
    split_noise,
)


@settings(derandomize=True, database=None, deadline=None)
@given(noise=st.floats(1e-3, 1e4), cohort=st.floats(0.01, 1e7), quantile=st.floats(0, 1))
def test_both_releases_together_cost_the_noise_multiplier(noise, cohort, quantile):
    updates, count = split_noise(AdaptiveClipping(target_quantile=quantile), noise, cohort)
    vote = max(abs(within - quantile) for within in (0, 1))
    assert (updates**-2 + (count / vote) ** -2) ** -0.5 == pytest.approx(noise, rel=1e-12)
    assert noise <= updates <= 1.021 * noise


def test_a_large_cohort_gets_the_published_count_noise():
    assert split_noise(AdaptiveClipping(), 1.0, 100) == pytest.approx((0.99**-0.5, 5))


@pytest.mark.parametrize("clipping", [FixedClipping(1.0), MedianClipping(), None])
def test_without_a_count_the_updates_get_all_the_noise(clipping):
    assert split_noise(clipping, 1.5, 100) == (1.5, 0)


def test_no_noise_means_none_on_the_count():
    assert split_noise(AdaptiveClipping(), 0, 100) == (0, 0)


@pytest.mark.parametrize("norm", [0, -1, 1e-25, 1e25, math.nan, math.inf])
def test_an_unusable_clip_norm_is_refused(norm):
    for rule in (FixedClipping, AdaptiveClipping):
        with pytest.raises(InputError, match="clip_norm"):
            rule(norm)
