"""A run in memory: its cohorts, model and engine, advanced one round at a time."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import numpy as np
import tree

from tff_clientdp.backends.choice import prepare
from tff_clientdp.backends.keras.isolation import names_kept, restart_names
from tff_clientdp.backends.keras.normalisation import after_round
from tff_clientdp.backends.optimizers import ClientOptimizer, ServerOptimizer
from tff_clientdp.backends.protocol import Algorithm, Cohort, State
from tff_clientdp.backends.server import Engine, NoisePrefetcher, open_engine
from tff_clientdp.data.population import FederatedData
from tff_clientdp.errors import ClientFailure, InputError
from tff_clientdp.evaluation.calibration import calibrated, constant_start, learn_calibration
from tff_clientdp.evaluation.scorer import Scorer
from tff_clientdp.evaluation.scores import SCORES
from tff_clientdp.models import MODELS, spec_of
from tff_clientdp.privacy.mechanisms.gaussian import Release
from tff_clientdp.privacy.mechanisms.sites import Sites, SiteSums
from tff_clientdp.privacy.plan import EVERYONE, HELD_OUT, TRAINING
from tff_clientdp.privacy.secret import coins_of
from tff_clientdp.privacy.sums import CALIBRATION, ExactSums, NoisedSums, Sums
from tff_clientdp.runs.cohorts import Cohorts
from tff_clientdp.runs.defaults import is_table
from tff_clientdp.runs.run_spec import RunSpec, check_model, rounds_table, summarise
from tff_clientdp.runs.settings import Execution
from tff_clientdp.runs.storage.checkpoint import Checkpoint
from tff_clientdp.runs.storage.migrations import stored_network
from tff_clientdp.runs.storage.records import RunRecord
from tff_clientdp.runs.trained_model import TrainedModel
from tff_clientdp.runtime import Cores, digest, tf, unflatten
from tff_clientdp.tables.encoding import pins_in
from tff_clientdp.tables.table import not_private

_DEFAULT_EVALUATIONS = 50
_TUNED = (
    "The model starts from the test data's constant guess, and its scale and bias are tuned on "
    "that data. This costs no privacy, but makes the scores slightly hopeful."
)

_OWN_MODEL = (
    "The model's code and first weights are taken as public, with any vocabulary and whatever "
    "adapt() learnt. One that was made from the clients' records is outside the guarantee."
)
_TRACKED = "Batch normalisation's moving statistics are part of each clipped and noised update."
_WEIGHTED = "Weights change only a client's own loss. Any class weights are taken as public."


class Simulation(contextlib.ExitStack):
    """Use it in a `with` block, which ends its threads and its engine.

    `coins` stand in for those of the data's clients, where an audit has added some.
    """

    def __init__(
        self,
        data: FederatedData,
        run_spec: RunSpec,
        execution: Execution,
        saved: Checkpoint | None = None,
        coins: np.ndarray | None = None,
    ) -> None:
        super().__init__()
        self._data, self._execution, settings = data, execution, run_spec.settings
        self._cores = self.enter_context(Cores(None if execution.ray else execution.workers))
        if run_spec.plan.search:
            restart_names()
        if settings.seed is not None:
            tf.keras.utils.set_random_seed(int(run_spec.secret.generator("model").integers(2**31)))
        spec, is_compiled = spec_of(settings.model), settings.loss == "compiled"
        spec.check(data)
        network = (saved and stored_network(saved.model, settings.model)) or spec.network(
            settings, data
        )
        self.model = prepare(data, network, self._cores, settings, run_spec.plan)
        if saved is not None:
            self.model.use_frozen(saved.frozen)
        if data.sites and data.sites.own:
            self._start_alike(data.sites, run_spec)
        task, self._fingerprint = self.model.task, self.model.fingerprint()
        self._frozen_file = f"frozen-{digest(task.frozen)}.npz" if task.frozen else None
        if is_compiled and run_spec.asked.get("client_optimizer") is None:
            compiled = self.model.client_settings()
            self._fingerprint["layers"] += [f"{name}={value}" for name, value in compiled.items()]
            run_spec = run_spec.with_gaps_filled(compiled)
        elif is_compiled and saved is None:
            # Naming the model's own optimiser keeps its rate. Naming another overrules it.
            with contextlib.suppress(InputError):
                compiled = self.model.client_settings()
                if compiled.get("client_optimizer") == settings.client_optimizer:
                    run_spec = run_spec.with_gaps_filled(compiled)
        self.run_spec = run_spec.for_model(task.size)
        self._scorer = Scorer(self.model.data, self.model)
        self._is_tuned = settings.test_tuning != "none"
        self.algorithm = _algorithm(self.run_spec, len(task.shapes), task.size, self.model.tracked)
        self._prefetcher = NoisePrefetcher(run_spec.secret, self.algorithm.mechanism, self._cores)
        if saved is not None:
            # Clients who were renamed since must keep their turns.
            coins = saved.state.get("coins")
        if coins is None and run_spec.plan.is_counted and data.statistics:
            ids = data.client_ids or range(data.clients)
            coins = coins_of(ids, b"turns" + bytes.fromhex(data.statistics.salt))
        self.coins, order = coins, saved.state.get("order") if saved else None
        self.cohorts = Cohorts(self.run_spec, task, order, coins)
        self._average = self.model.first_weights
        if self._is_tuned and not data.parent:
            self._average = constant_start(self._tensors, data.baseline)
        self._server = self.algorithm.initial_state(self._average)
        self._final, self._rounds_sent = saved.final if saved else None, 0
        self._history: dict[str, np.ndarray] = defaultdict(
            lambda: np.full(run_spec.plan.rounds, np.nan)
        )
        if saved is not None:
            self._restore(saved)

    @property
    def rounds_done(self) -> int:
        return int(self._server.mechanism.rounds_done)

    @property
    def has_diverged(self) -> bool:
        return bool((self._history["diverged"] == 1).any())

    @property
    def is_over(self) -> bool:
        return self.has_diverged or self.rounds_done == self.run_spec.plan.rounds

    @property
    def weights(self) -> np.ndarray:
        """Those that are saved, once the run is over."""
        return self._calibrated(self._final["calibration"] if self._final else None)

    def advance(self, seconds: float) -> None:
        """Trains for about that long, and concludes the run once it is over.

        Each round that an untrusted server sees must be recorded first, so then it trains one.
        """
        due = time.monotonic() + seconds * (not self.run_spec.plan.noise.by_clients)
        while not self.is_over:
            self.run_round()
            if time.monotonic() >= due:
                break
        if self.is_over and not self.has_diverged and not self._is_concluded:
            self._conclude()

    def run_round(self) -> Release:
        settings, rounds = self.run_spec.settings, self.run_spec.plan.rounds
        index = self.rounds_done
        cohort = self.cohorts.of_round(index)
        if index < self._rounds_sent:
            cohort = cohort.take(np.zeros(len(cohort), bool))
        draws = functools.cache(self._prefetcher.start(index, len(cohort)))
        server, release = self._step(cohort, draws)
        weights = self.model.constrained(self._with_statistics(server.weights, release))
        self._server = server._replace(weights=weights)
        # A moving average of the weights has less of their noise.
        share = (1 - settings.averaging) / (1 - settings.averaging ** (index + 1))
        self._average = self.model.constrained((1 - share) * self._average + share * weights)
        eval_every = settings.eval_every or math.ceil(rounds / _DEFAULT_EVALUATIONS)
        is_scored = (index + 1) % eval_every == 0 or index + 1 == rounds
        is_scored |= not np.isfinite(self._server.weights).all()
        self._note(release.measurements | (self._scores_so_far() if is_scored else {}))
        return release

    def checkpoint(self) -> Checkpoint:
        run_spec, plan = self.run_spec, self.run_spec.plan
        state = {
            "server": self._server,
            "average": self._average,
            "history": self._history_so_far(),
            "order": self.cohorts.sampler.order,
            "coins": () if self.coins is None else self.coins,
        }
        about_to_send = min(self.rounds_done + 1, plan.rounds) if plan.noise.by_clients else 0
        return Checkpoint(
            asked=run_spec.asked,
            settings=run_spec.settings.as_json(),
            plan=plan,
            data=run_spec.data,
            fitted=None if self._data.protected else self._data.fitted,
            model=self._fingerprint,
            frozen_file=self._frozen_file,
            state={"/".join(path): leaf for path, leaf in tree.flatten_with_path(state)},
            frozen=self.model.task.frozen,
            statistics=self._data.statistics,
            final=self._final,
            rounds_sent=max(about_to_send, self._rounds_sent),
            release=None if self._rounds_sent else version("tff-clientdp"),
        )

    def record(self, label: str) -> RunRecord:
        task, is_public = self.model.task, self._data.protected is None
        rounds = rounds_table(self.run_spec, self.rounds_done, self._history_so_far())
        scores = (
            self._final["scores"]
            if self._final and self._is_concluded
            else self._scorer.before_the_end
        )
        applies = {
            _TUNED: self._is_tuned and is_public,
            _OWN_MODEL: self.run_spec.settings.model not in MODELS,
            _TRACKED: self.model.tracked,
            _WEIGHTED: task.weights is not None,
        }
        summary = summarise(
            self.run_spec,
            self._data,
            rounds,
            {"diverged": self.has_diverged, **scores},
            parameters=task.size,
            statistic_bound=self.algorithm.mechanism.statistic_bound,
            facts=[task.objective.sentence, *(fact for fact in applies if applies[fact])],
        )
        if "own_epsilon" in summary:
            rounds["epsilon"] = summary["epsilon"] or np.nan
        return RunRecord(label, summary, rounds)

    def trained_model(self) -> TrainedModel:
        data, objective = self.model.data, self.model.task.objective
        heads = [
            [name, head and head.kind, bool(head and head.has_probabilities)]
            for name, head in objective.heads.items()
        ]
        return TrainedModel(
            self.model.saved(self.weights),
            data.classes,
            data.encoding,
            objective.output_scale,
            self.rounds_done,
            data.shareable,
            heads,
            data.vocabulary,
            data.labels_are_text,
            list(data.array_columns),
            any(kind.startswith("photos") for kind in data.array_columns.values()),
        )

    @functools.cached_property
    def _engine(self) -> Engine:
        engine = open_engine(
            self._execution.engine,
            self.model.task,
            self.algorithm,
            self._cores,
            diagnostics=self.run_spec.settings.diagnostics,
            ray=self._execution.ray,
            workers=self._execution.workers,
        )
        self.enter_context(names_kept())
        return self.enter_context(engine)

    def _start_alike(self, sites: Sites, run_spec: RunSpec) -> None:
        """Each site has drawn weights of its own. All take those of the first."""
        if self._execution.engine != "fast" or run_spec.plan.no_guarantee or run_spec.secret.seeded:
            raise InputError("A site needs the fast engine, a guarantee and no seed.")
        data, model = self._data, self.model
        # Where a site keeps its copy of an encoder is its own affair.
        encoding = (data.encoding or {}) | dict.fromkeys(pins_in(data.encoding))
        about = [data.classes, encoding, data.target_scale, model.fingerprint()["layers"]]
        known = digest([np.frombuffer(json.dumps(about).encode(), np.uint8)])
        model.first_weights = sites.agreed("the first weights", model.first_weights, known)
        frozen = enumerate(model.task.frozen)
        model.use_frozen(tuple(sites.agreed(f"frozen weight {n}", each) for n, each in frozen))

    def _agreed(self, label: str, values: np.ndarray) -> np.ndarray:
        """The sites' machines may differ in the last bits."""
        return self._data.sites.agreed(label, values) if self._data.sites else values

    def _source(self, purpose: str, cost: float, clients: str) -> NoisedSums:
        secret, sites = self.run_spec.secret, self._data.sites
        if sites is None:
            return NoisedSums(secret, purpose, cost)
        colluders = self.run_spec.plan.noise.as_settings()["max_colluders"]
        return SiteSums(secret, purpose, cost, clients, sites, colluders)

    def _step(self, cohort: Cohort, draws: Callable[[], Any]) -> tuple[State, Release]:
        """No protected client can stop a run: one on whom the model fails counts as empty."""
        plan, index, source = self.run_spec.plan, self.rounds_done, None
        if self._data.sites and not plan.no_guarantee:
            cost = 1 / plan.noise_multipliers[index] ** 2
            source = self._source(f"round {index + 1}", cost, TRAINING)
        try:
            return self._engine.step(self._server, cohort, draws, source)
        except ClientFailure as error:
            warnings.warn(f"Not private: training failed with: {error.detail}", stacklevel=2)
            if not self._data.forgives_failures:
                raise

        def failing(suspects: np.ndarray) -> list[int]:
            try:
                alone = np.isin(np.arange(len(cohort)), suspects)
                self._engine.step(self._server, cohort.capped(alone * cohort.sizes), draws)
            except ClientFailure:
                if len(suspects) == 1:
                    return suspects.tolist()
                return [each for half in np.array_split(suspects, 2) for each in failing(half)]
            return []

        sizes = cohort.sizes.copy()
        sizes[failing(np.arange(len(cohort)))] = 0
        return self._engine.step(self._server, cohort.capped(sizes), draws, source)

    def _with_statistics(self, weights: np.ndarray, release: Release) -> np.ndarray:
        """Returns the weights with any moving statistics as the round's release moves them."""
        if not (tracked := self.model.tracked):
            return weights
        measured = release.measurements
        scale = float(self.algorithm.mechanism.tracking_scale(measured["clip_norm"]))
        # Without privacy, an empty round has no mean.
        moves, noise = np.nan_to_num(release.mean[-tracked:]), measured["noise_stddev"]
        found = moves / scale, float(np.nan_to_num(noise)) / scale, self.rounds_done + 1
        return np.append(weights[:-tracked], after_round(self._server.weights[-tracked:], *found))

    @property
    def _tensors(self) -> list[np.ndarray]:
        """The moving average of the weights, layer by layer."""
        return list(map(np.asarray, unflatten(self._average, self.model.task.shapes)))

    @property
    def _is_concluded(self) -> bool:
        return bool(self._final and self._final["rounds"] == self.run_spec.plan.rounds)

    def _sums(self, release: str, clients: str) -> Sums | None:
        """Returns the source for a release after the last round, unless the plan has no room."""
        plan = self.run_spec.plan
        if self._data.protected is None or plan.no_guarantee:
            return ExactSums()
        cost = plan.allowance(release)
        return self._source(f"{release} {plan.rounds}", cost, clients) if cost else None

    def _conclude(self) -> None:
        """Makes the last releases. They are saved before they are shown, and never made again."""
        self._average = self._agreed("the last weights", self._average)
        with not_private():
            calibration = self._calibration(self._sums(CALIBRATION.name, EVERYONE))
            if calibration:
                calibration = self._agreed(
                    "the scale and bias", np.array(calibration, np.float32)
                ).tolist()
            scores: dict[str, Any] = {"constant": {}}
            if (sums := self._sums(SCORES, HELD_OUT)) is not None:
                scores = self._scorer.at_the_end(self._calibrated(calibration), sums)
        # No site publishes until all have signed that they saw the same totals.
        self._agreed("the end", np.zeros(0, np.float32))
        self._final = {"rounds": self.rounds_done, "calibration": calibration, "scores": scores}
        # An encoder may be on another machine, and a model that writes variables has no one answer.
        is_plain = self.model.is_stateless
        if is_table(self._data) and is_plain and not pins_in(self._data.encoding):
            # The user's own model may fail on made-up rows.
            with contextlib.suppress(InputError, tf.errors.OpError):
                scores["effects"] = self.trained_model().largest_effects(scores.get("mean_of"))
        last: dict[str, Any] = {name: scores.get(name) for name in ("accuracy", "rmse", "log_loss")}
        if self._data.protected:
            for name in last.keys() & scores.get("intervals", {}).keys():
                last[f"{name}_low"], last[f"{name}_high"] = scores["intervals"][name]
        self._note({name: value for name, value in last.items() if value is not None})

    def _scores_so_far(self) -> dict[str, float]:
        """Protected clients are asked only at the end, so that one figure gets their budget."""
        if self._scorer.has_diverged(self._average):
            return {"diverged": 1}
        if self._data.protected:
            return {}
        return self._scorer.in_training(self._calibrated(self._calibration(ExactSums())))

    def _calibration(self, sums: Sums | None) -> list[float] | None:
        if sums is None or not self._is_tuned:
            return None
        data, mends_bias = self._data, self.run_spec.settings.test_tuning == "bias-and-scale"
        scale, *shift = learn_calibration(
            self._tensors, self.model.for_statistics, data.baseline, sums, mends_bias
        )
        # Only clipping leaves the weights short of where they belong.
        return [scale if self.run_spec.plan.clipping.bounds_updates else min(scale, 1), *shift]

    def _calibrated(self, calibration: list[float] | None) -> np.ndarray:
        return (
            calibrated(self._tensors, self._data.baseline, calibration)
            if calibration
            else self._average
        )

    def _note(self, values: dict[str, Any]) -> None:
        for name, value in values.items():
            self._history[name][self.rounds_done - 1] = value

    def _history_so_far(self) -> dict[str, np.ndarray]:
        return {name: values[: self.rounds_done] for name, values in self._history.items()}

    def _restore(self, saved: Checkpoint) -> None:
        check_model(saved.model, self._fingerprint)
        if saved.frozen_file not in (None, self._frozen_file):
            raise InputError(
                f"The run's frozen weights, in private/{saved.frozen_file}, are gone, and the "
                "model function gives others. Restore that file, or choose another folder."
            )
        stored = tree.map_structure_with_path(
            lambda path, _: np.asarray(saved.state["/".join(path)]),
            {"server": self._server, "average": self._average},
        )
        self._server, self._average = stored["server"], stored["average"]
        # With a seed the clients send the same bytes again, if the code and the plan are the same.
        repeats = self.run_spec.secret.seeded and saved.release == version("tff-clientdp")
        repeats &= saved.plan.to_json() == self.run_spec.plan.to_json()
        if saved.rounds_sent > self.rounds_done and not repeats:
            self._rounds_sent = saved.rounds_sent
            warnings.warn(
                f"The server may have seen all messages up to round {saved.rounds_sent:,}, "
                "so until then the clients send nothing.",
                stacklevel=2,
            )
        for path, values in saved.state.items():
            if path.startswith("history/"):
                self._history[path.removeprefix("history/")][: len(values)] = values


def _algorithm(run_spec: RunSpec, layers: int, size: int, tracked: int) -> Algorithm:
    plan, settings = run_spec.plan, run_spec.settings
    return Algorithm(
        plan.noise.mechanism(
            plan.clipping,
            plan.noise_multipliers,
            plan.clients_per_round,
            layers,
            plan.noise,
            size,
            tracked,
        ),
        ServerOptimizer(
            settings.server_optimizer, settings.server_learning_rate, settings.server_momentum or 0
        ),
        settings.batch_size,
        settings.local_epochs,
        settings.client_learning_rate,
        settings.client_learning_rate_decay,
        ClientOptimizer(settings.client_optimizer, settings.client_momentum, settings.fedprox),
        settings.max_steps,
    )
