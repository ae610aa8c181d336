"""Who trains in each round, and on which of their examples."""

import numpy as np

from tff_clientdp.backends.protocol import Cohort, Workload
from tff_clientdp.data.population import WHOLE_CLIENT
from tff_clientdp.privacy.participation import Order
from tff_clientdp.runs.run_spec import RunSpec


class Cohorts:
    """They depend on the secret, the round, and the slots' `order` or the clients' `coins` alone.

    A resumed run has a new secret, so it passes its stored order. There are coins only where the
    plan's clients are a noised count.
    """

    def __init__(
        self,
        run_spec: RunSpec,
        task: Workload,
        order: np.ndarray | None = None,
        coins: np.ndarray | None = None,
    ) -> None:
        self._run_spec, self._task, plan = run_spec, task, run_spec.plan
        kind, sizes = plan.participation, (plan.clients, plan.clients_per_round)
        places: Order = run_spec.secret.generator("order") if order is None else order
        self.sampler = (
            kind.sampler(*sizes, places) if coins is None else kind.sampler_by_coins(*sizes, coins)
        )

    def of_round(self, index: int) -> Cohort:
        settings, secret, task = self._run_spec.settings, self._run_spec.secret, self._task
        rng = secret.generator(f"round {index}")
        slots = self.sampler.cohort(index, rng)
        # Every slot is drawn alike, so it doesn't matter which of them the clients fill.
        clients = slots[slots < len(task.partition)]
        cohort = Cohort.of(task.partition, clients, secret.generator(f"clients {index}"))
        reached = (settings.max_steps or WHOLE_CLIENT) * settings.batch_size
        most = min(settings.max_examples or WHOLE_CLIENT, reached)
        cohort = cohort.shuffled(min(settings.batch_size, most))
        if most < WHOLE_CLIENT:
            cohort = cohort.capped(most)
        if self._run_spec.plan.noise.by_clients:
            # An unused slot sends its noise like any client, and one that drops out sends none.
            return cohort.filled_to(len(slots)).take(self._stays(index, len(slots)))
        if settings.client_dropout:
            return cohort.capped(self._stays(index, len(cohort)) * cohort.sizes)
        return cohort

    def _stays(self, index: int, count: int) -> np.ndarray:
        coins = self._run_spec.secret.generator(f"dropouts {index}").random(count)
        return coins >= self._run_spec.settings.client_dropout
