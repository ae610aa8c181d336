import collections
import math

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_federated as tff

import tff_clientdp as cdp
from tff_clientdp.backends.tff.factory import merge_norms
from tff_clientdp.backends.tff.states import aggregators_in

UNIT = cdp.FixedClipping(1.0)


def vector(size, dtype=np.float32):
    return tff.TensorType(dtype, [size])


def rounds(factory, value_type, *cohorts):
    process = factory.create(tff.to_type(value_type))
    state, outputs = process.initialize(), []
    for cohort in cohorts:
        outputs.append(process.next(state, cohort))
        state = outputs[-1].state
    return outputs


def test_all_tensors_are_clipped_as_one_vector():
    factory = cdp.ClientDPFactory(0, 1, UNIT)
    large, small = rounds(factory, (vector(1), vector(1)), [([3.0], [4.0])], [([0.3], [0.4])])
    np.testing.assert_allclose(large.result, [[0.6], [0.8]], rtol=1e-7)
    np.testing.assert_array_equal(small.result, np.float32([[0.3], [0.4]]))
    assert large.measurements["clip_norm"] == 1


def test_the_sum_is_divided_by_the_expected_cohort():
    (output,) = rounds(cdp.ClientDPFactory(0, 16, UNIT), vector(1), [[1.0]] * 10)
    assert output.result == [0.625]


def test_noise_has_its_scale_and_is_fresh_for_each_round_tensor_and_cohort_size():
    factory = cdp.ClientDPFactory(1.5, 100, cdp.FixedClipping(2.0), seed=0)
    zeros = (np.zeros(50_000, np.float32),) * 2
    outputs = rounds(factory, (vector(50_000),) * 2, [zeros] * 100, [zeros] * 3, [zeros] * 100)
    draws = np.concatenate([output.result for output in outputs])
    assert draws.std(axis=1) == pytest.approx(0.03, rel=0.01)
    assert draws.std() != pytest.approx(0.029, rel=0.01)
    assert np.abs(np.corrcoef(draws) - np.eye(6)).max() < 0.02


@pytest.mark.parametrize("clipping", [UNIT, cdp.AdaptiveClipping(1.0), cdp.MedianClipping()])
def test_an_empty_round_is_noised_and_counted(clipping):
    (output,) = rounds(cdp.ClientDPFactory(1, 100, clipping, seed=0), vector(50_000), [])
    assert output.result.std() == pytest.approx(0.01, rel=0.02)
    assert output.state.mechanism.rounds_done == 1


def test_any_floats_move_the_result_by_at_most_the_bound():
    cohorts = [[[0.5, 0.0], [bad, bad]] for bad in (math.nan, math.inf, 3e38, 2e19)]
    for output in rounds(cdp.ClientDPFactory(0, 4, UNIT), vector(2), *cohorts):
        assert np.linalg.norm(output.result - [0.125, 0]) <= 0.25 * (1 + 1e-6)


def test_the_adaptive_clip_norm_grows_geometrically():
    outputs = rounds(cdp.ClientDPFactory(0, 3), vector(1), *[[[10.0]] * 3] * 11)
    used = [output.measurements["clip_norm"] for output in outputs]
    assert [used[0], used[1], used[10]] == pytest.approx([0.1, 0.11052, 0.27183], abs=1e-5)


def test_a_small_adaptive_cohort_runs_and_both_releases_together_cost_z():
    (output,) = rounds(cdp.dp_aggregator(1, 10), vector(1), [[1.0]] * 10)
    update, count = (
        output.measurements[n] for n in ("update_noise_multiplier", "count_noise_stddev")
    )
    assert update**-2 + (2 * count) ** -2 == pytest.approx(1)
    assert update < 1.03


def test_median_clipping():
    odd, even = np.diag(np.float32([1, 2, 10])), np.diag(np.float32([1, 3, 0]))[:2]
    factory = cdp.ClientDPFactory(0, 1, cdp.MedianClipping())
    first, second = rounds(factory, vector(3), list(odd), list(even))
    np.testing.assert_allclose(first.result, [1, 2, 2])
    assert second.measurements["clip_norm"] == 2


def test_partial_lists_of_norms_merge():
    # TFF's local runtime never merges, so no round reaches this.
    assert merge_norms(np.array([1.0]), np.array([2.0, 3.0])).tolist() == [1, 2, 3]


def test_nested_structures_keep_their_containers_and_types():
    pair = collections.namedtuple("pair", "a b")
    value_type = collections.OrderedDict(
        x=pair(vector(1, np.float64), [vector(1, np.float16)]), y=tff.TensorType(np.float32)
    )
    value = collections.OrderedDict(x=pair(np.float64([2]), [np.float16([2])]), y=1.0)
    (output,) = rounds(cdp.ClientDPFactory(0, 1, cdp.FixedClipping(1.5)), value_type, [value])
    assert tf.nest.map_structure(lambda v: v.item(), output.result) == {"x": pair(1, [1]), "y": 0.5}
    assert [v.dtype for v in tf.nest.flatten(output.result)] == ["float64", "float16", "float32"]


def test_a_structure_without_a_python_container():
    value_type = tff.StructType([("a", vector(1)), ("b", vector(1))])
    (output,) = rounds(cdp.ClientDPFactory(0, 1, UNIT), value_type, [{"a": [3.0], "b": [4.0]}])
    assert output.result["b"] == pytest.approx([0.8])


def test_an_integer_tensor_is_refused_by_name():
    value_type = collections.OrderedDict(w=vector(2), steps=tff.TensorType(np.int32))
    with pytest.raises(TypeError, match=r"\['steps'\] is int32"):
        cdp.dp_aggregator(1, 10).create(tff.to_type(value_type))


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ((math.nan, 10), "noise_multiplier"),
        ((-1, 10), "noise_multiplier"),
        ((1, 0), "clients_per_round"),
        (([1, 1], [5, 5, 5]), "clients_per_round"),
        ((1, 10, "fixed"), "clipping"),
    ],
)
def test_bad_arguments_are_refused_by_name(arguments, name):
    with pytest.raises(cdp.InputError, match=name):
        cdp.ClientDPFactory(*arguments)


def test_weights_change_nothing():
    factory = tff.aggregators.as_weighted_aggregator(cdp.ClientDPFactory(1, 2, UNIT, seed=0))
    process = factory.create(vector(1), tff.TensorType(np.float32))
    light, heavy = (
        process.next(state=process.initialize(), value=[[1.0], [-3.0]], weight=[1.0, w])
        for w in (1.0, 1e3)
    )
    assert light.result == heavy.result


def test_schedules_are_followed_and_end():
    process = cdp.ClientDPFactory([0, 2], [4, 10], UNIT).create(vector(1))
    first = process.next(process.initialize(), [[1.0]])
    second = process.next(first.state, [[1.0]])
    assert (first.result, second.measurements["noise_stddev"]) == ([0.25], 0.2)
    with pytest.raises(Exception, match="schedule ends after 2 rounds"):
        process.next(second.state, [[1.0]])


def test_each_initialize_draws_a_new_key_unless_seeded():
    tf.random.set_seed(1)
    unseeded = cdp.ClientDPFactory(1, 1).create(vector(1))
    seeded = cdp.ClientDPFactory(1, 1, seed=5).create(vector(1))
    keys = np.array([unseeded.initialize().mechanism.key for _ in range(4)])
    assert len(np.unique(keys)) == 8
    assert np.abs(keys).min() > 2**32
    assert (seeded.initialize().mechanism.key == seeded.initialize().mechanism.key).all()


@pytest.mark.parametrize("adaptive", [False, True])
def test_without_noise_it_equals_the_stock_factory(adaptive):
    stock = tff.aggregators.DifferentiallyPrivateFactory
    ours, theirs = (
        (cdp.ClientDPFactory(0, 5), stock.gaussian_adaptive(0.0, 5.0, clipped_count_stddev=0.0))
        if adaptive
        else (
            cdp.ClientDPFactory(0, 5, cdp.FixedClipping(0.1)),
            stock.gaussian_fixed(0.0, 5.0, 0.1),
        )
    )
    values = np.random.default_rng(0).normal(scale=0.05, size=(4, 6, 2, 3)).astype(np.float32)
    cohorts = [[tuple(client) for client in cohort] for cohort in values]
    results = [[o.result for o in rounds(f, (vector(3),) * 2, *cohorts)] for f in (ours, theirs)]
    np.testing.assert_allclose(*results, atol=1e-7)


def test_it_nests_inside_and_around_other_aggregators():
    halving = tff.aggregators.clipping_factory(0.5, tff.aggregators.SumFactory())
    inner = cdp.ClientDPFactory(0, 2, UNIT, sum_factory=halving)
    outer = tff.aggregators.zeroing_factory(100.0, tff.aggregators.HadamardTransformFactory(inner))
    (output,) = rounds(outer, vector(2), [[3.0, 4.0], [500.0, 0.0]])
    np.testing.assert_allclose(output.result, [0.15, 0.2], atol=1e-6)
    assert [found.rules for found in aggregators_in(output.state)] == [inner.rules]
    with pytest.warns(cdp.PrivacyWarning, match="no noise"):
        assert inner.epsilon(output.state, clients=10, delta=1e-3) == math.inf


def test_epsilon_comes_from_the_state():
    factory = cdp.dp_aggregator(1, 30)
    state = rounds(factory, vector(1), *[[]] * 11)[-1].state
    assert factory.epsilon(state, 100, 1e-3, sampling="poisson") == pytest.approx(4.7699, abs=1e-3)
    with pytest.warns(cdp.PrivacyWarning, match="almost nothing"):
        assert factory.epsilon(state, 100, 1e-3, sampling="fixed") == pytest.approx(31.7, abs=0.1)
    with pytest.warns(cdp.PrivacyWarning, match="Nominal ε: 4.77"):
        median = cdp.ClientDPFactory(1, 30, cdp.MedianClipping())
        assert median.epsilon(state, 100, 1e-3) == math.inf


def test_a_scalar_process_has_tffs_signature_and_takes_both_names_of_its_value():
    process = cdp.ClientDPFactory(0, 2, UNIT).create(tff.TensorType(np.float32))
    state_type = process.initialize.type_signature.result
    signature = process.next.type_signature
    parameter = collections.OrderedDict(
        state=state_type, value=tff.FederatedType(np.float32, tff.CLIENTS)
    )
    tff.test.assert_types_equivalent(signature.parameter, tff.to_type(parameter))
    tff.test.assert_types_identical(signature.result.state, state_type)
    tff.test.assert_types_identical(
        signature.result.result, tff.FederatedType(np.float32, tff.SERVER)
    )
    assert not process.is_weighted
    state = process.initialize()
    assert process.next(state=state, value=[0.5, 3.0]).result == 0.75
    assert process.next(state=state, values=[0.5, 3.0]).result == 0.75
    assert process.next(state, values=[0.5, 3.0]).state.sum == ()


@pytest.mark.parametrize(
    "value_type",
    [
        tff.FederatedType(np.float32, tff.SERVER),
        tff.FunctionType(None, ()),
        tff.SequenceType(np.float32),
        tff.TensorType(np.float32, [None]),
        tff.TensorType(np.str_),
    ],
)
def test_types_that_are_no_float_tensors_are_refused(value_type):
    with pytest.raises(TypeError, match="float tensors of known shape"):
        cdp.dp_aggregator(1, 10).create(value_type)


def test_no_unseeded_state_replays_its_noise_whatever_the_global_seed():
    def seeded_globally():
        tf.random.set_seed(1)
        return cdp.ClientDPFactory(1, 100).create(vector(3))

    process = seeded_globally()
    state = process.initialize()
    outputs = [process.next(state, []), process.next(state, [])]
    with cdp.tff_worker():
        outputs += [process.next(state, []), seeded_globally().next(state, [])]
    assert len(np.unique([output.result for output in outputs])) == 12
    assert len({output.state.mechanism.clip_norm for output in outputs}) == 4
