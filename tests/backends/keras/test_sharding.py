"""How clients are dealt to Ray's workers, and dealt again, with stand-ins for the workers."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import tff_clientdp as cdp
from tff_clientdp.backends import ray_trainer
from tff_clientdp.backends.protocol import Cohort, Work
from tff_clientdp.backends.ray_trainer import Shard, Sharding
from tff_clientdp.cluster.actor_pool import ActorPool, Worker, WorkerLostError
from tff_clientdp.data.population import Partition
from tff_clientdp.runs.run_spec import identify
from tff_clientdp.runs.simulation import Simulation
from tff_clientdp.runtime import Cores
from tff_clientdp.tables.sparse_rows import SparseRows

SIZES = [0, 3, 9, 30, 5, 5, 1, 12, 0, 7]


def prepared(data, **settings):
    with Simulation(data, identify(data, cdp.Settings(**settings)), cdp.Execution()) as run:
        return run.model.task, run.algorithm


@pytest.fixture(scope="module")
def task(population):
    return prepared(population(SIZES))[0]


def everyone(partition):
    return Cohort.of(partition, np.arange(len(partition)), np.random.default_rng(0)).shuffled(2)


@pytest.mark.parametrize("shares", [1, 2, 3, 7])
def test_a_share_holds_its_own_clients_examples_and_no_others(task, shares):
    rng, rows = np.random.default_rng(shares), len(task.labels)
    # Clients of two stretches each, which overlap, may be empty, and may end at the last row.
    starts = rng.integers(rows + 1, size=(30, 2))
    lengths = np.minimum(rng.integers(4, size=(30, 2)), rows - starts)
    partition = Partition(rng.permutation(rows), starts, lengths)
    task, sharding, cohort = (
        replace(task, partition=partition),
        Sharding(partition),
        everyone(partition),
    )
    parts = sharding.split(cohort, shares)
    assert sorted(key for part in parts for key in part.keys[:, 0]) == sorted(cohort.keys[:, 0])
    for turn, part in enumerate(parts):
        clients = sharding.clients(turn, shares)
        share, own = Shard.of(task, clients), partition.rows(clients)
        np.testing.assert_array_equal(part.keys, cohort.keys[clients])
        np.testing.assert_array_equal(share.rows, np.unique(own))
        held, numbers = share.task, share.renumbered(part).rows
        np.testing.assert_array_equal(held.features[numbers], task.features[part.rows])
        np.testing.assert_array_equal(held.labels[numbers], task.labels[part.rows])
        np.testing.assert_array_equal(share.rows[held.partition.rows(np.arange(len(part)))], own)


@pytest.mark.parametrize("most", [0, 1, 3])
def test_a_client_who_draws_only_some_rows_still_trains_on_its_own(task, most):
    sharding, cohort = Sharding(task.partition), everyone(task.partition).capped(most).filled_to(12)
    for turn, part in enumerate(sharding.split(cohort, 2)):
        share = Shard.of(task, sharding.clients(turn, 2))
        found = share.task.features[share.renumbered(part).rows]
        np.testing.assert_array_equal(found, task.features[part.rows])
    with pytest.raises(RuntimeError, match="doesn't hold"):
        share.renumbered(everyone(task.partition))


def test_shares_are_about_equal_and_an_empty_cohort_splits(task):
    sharding = Sharding(task.partition)
    assert [task.partition.sizes(sharding.clients(turn, 2)).sum() for turn in (0, 1)] == [43, 29]
    assert sharding.most_shares == np.count_nonzero(SIZES)
    nobody = everyone(task.partition).take(np.zeros(len(SIZES), bool))
    assert list(map(len, sharding.split(nobody, 2))) == [0, 0]


class Actor:
    def __init__(self):
        self.trainer = ray_trainer.ShardTrainer()

    def __getattr__(self, name):
        def answer(*arguments):
            return getattr(self.trainer, name)(*arguments) if self.trainer else WorkerLostError()

        return SimpleNamespace(remote=answer)


class ActorsHere(ActorPool):
    def __init__(self, nodes):
        self.alive = [{"NodeID": node, "Alive": True} for node in nodes]
        self.ray = SimpleNamespace(put=lambda x: x, kill=id, nodes=lambda: self.alive)
        self.workers = list(map(self._start, nodes))

    def result(self, pending):
        if isinstance(pending, WorkerLostError):
            raise pending
        return pending

    def _start(self, node, restarts=0):
        return Worker(Actor(), node, restarts)


@pytest.mark.parametrize("is_table", [False, True])
def test_a_node_lost_between_norms_and_totals_changes_nothing(population, is_table):
    pytest.importorskip("ray")
    task, algorithm = prepared(population(SIZES), clipping="median", batch_size=10**9)
    if is_table:
        task = replace(task, features=SparseRows.of(task.features))
    work = Work(np.zeros(task.size, np.float32), 0.1, everyone(task.partition))
    released, actors = algorithm.mechanism.initial_state.released, ActorsHere("ab")
    with Cores(1) as cores:
        alone = task.trainer(algorithm, cores, False).totals(work, released)
    pool = ray_trainer.RayTrainer(actors, Sharding(task.partition), task, algorithm, False)
    norms, kept = pool.norms(work)
    actors.workers[0].actor.trainer, actors.alive[0]["Alive"] = None, False
    split = pool.totals(work, released, kept)

    np.testing.assert_allclose(split.updates, alone.updates, atol=1e-6)
    np.testing.assert_allclose(np.sort(norms), np.sort(alone.norms))
    np.testing.assert_array_equal(np.sort(split.norms), np.sort(alone.norms))
    actors.workers[0].actor.trainer, actors.alive[1]["Alive"] = None, False
    with pytest.raises(cdp.InputError, match="Every Ray worker was lost"):
        pool.totals(work, released)
