import math

import pytest

from tff_clientdp.errors import InputError
from tff_clientdp.runs.scatter_recipe import needs_coarse_features, scatter_recipe


@pytest.mark.parametrize("clipping", ["fixed", "adaptive"])
@pytest.mark.parametrize("epsilon", [1e-20, 0.1, 50])
@pytest.mark.parametrize("clients", [1, 10, 1_000, 1_000_000])
def test_settings_are_usable(clients, epsilon, clipping):
    recipe = scatter_recipe(clients, epsilon, 1e-7, clipping=clipping)
    assert 10 <= recipe["rounds"] <= 200
    assert 0 < recipe["sampling_rate"] <= 1
    assert recipe["sampling_rate"] * clients >= min(clients, 50)
    assert 0 <= recipe["server_momentum"] < 1
    assert 0 <= recipe["averaging"] < 1
    assert 0 < recipe["server_learning_rate"] < math.inf
    assert 0 < recipe["client_learning_rate"] < math.inf
    assert recipe["clipping"] == clipping


def test_a_larger_budget_or_population_buys_more_rounds_and_finer_features():
    tight = (100, 1, 1e-3)
    assert needs_coarse_features(*tight)
    for looser in [(1_000, 1, 1e-3), (100, 8, 1e-3), (100, 1, 0.1)]:
        assert scatter_recipe(*looser)["rounds"] > scatter_recipe(*tight)["rounds"]
        assert not needs_coarse_features(*looser)


@pytest.mark.parametrize(
    ("name", "value"), [("clients", 0), ("epsilon", math.nan), ("delta", 1), ("clipping", "median")]
)
def test_bad_input_is_refused_by_name(name, value):
    with pytest.raises(InputError, match=name):
        scatter_recipe(**{"clients": 100, "epsilon": 1, "delta": 1e-3, name: value})
