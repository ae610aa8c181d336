import pytest

import tff_clientdp as cdp
from tff_clientdp.runs.defaults import default_momentum, plan_for, with_defaults


def momentum(clients=10_000, parameters=50_000, **settings):
    values = with_defaults(cdp.Settings(clients_per_round=20, **settings), clients)
    return default_momentum(plan_for(values, clients), parameters)


def test_momentum_falls_with_more_noise_weights_or_rounds():
    assert momentum(rounds=4, noise_multiplier=1) == 0.75
    assert momentum(rounds=8, noise_multiplier=1) == 0.5
    assert momentum(rounds=4, noise_multiplier=1, parameters=100_000) == 0.5
    assert momentum(noise_multiplier=[1, 1, 1, 1, 2]) == 0.5
    assert momentum(rounds=4, noise_multiplier=10) == 0
    assert momentum(rounds=4, noise_multiplier=1e200) == 0


@pytest.mark.parametrize(("clients", "expected"), [(20, 0), (100, 0.5), (10_000, 0.9)])
def test_without_noise_the_population_sets_the_momentum(clients, expected):
    assert momentum(clients, noise_multiplier=0) == expected
    assert momentum(clients, clipping="none") == expected


def test_a_run_trains_with_the_momentum_that_it_records(population, train):
    data = population([2] * 400, shape=(500,))
    plan = {"clients_per_round": 4, "noise_multiplier": 2, "rounds": 2, "seed": 0}
    record, weights = train(data, **plan)
    assert record.summary["settings"]["server_momentum"] == 0.62
    assert (weights == train(data, **plan, server_momentum=0.62)[1]).all()
    assert (weights != train(data, **plan, server_momentum=0.75)[1]).any()


def test_an_extended_run_keeps_its_momentum(population, train, tmp_path):
    data = population([2] * 400, shape=(500,))
    for rounds in (2, 6):
        record, _ = train(data, tmp_path, clients_per_round=4, noise_multiplier=2, rounds=rounds)
        assert record.summary["settings"]["server_momentum"] == 0.62
