"""Importance sampling as the training ranks run it.

The rates change only after every `sampling.interval` steps. Rank 0 computes them and the others copy them,
so all draw the same batches, and a checkpoint's scores decide the rest of its interval.
"""

import logging
import math
from collections.abc import Iterator, Mapping

import numpy as np

from mpitrain.data.loader import Batch, Loader
from mpitrain.data.plan import Plan
from mpitrain.job.comm import Comm
from mpitrain.job.timers import Timers
from mpitrain.optim import schedules
from mpitrain.optim.parameters import Weights
from mpitrain.strategies.importance.draw import Drawer
from mpitrain.strategies.importance.probe import Probe
from mpitrain.strategies.importance.proposal import Variances, effective_sample_size, rates_for
from mpitrain.strategies.importance.scorers import Scorers
from mpitrain.strategies.importance.sweep import DRAWS, UNSCORED, UTTERANCES_A_TASK, Scored, Sweep
from mpitrain.strategies.importance.table import ScoreTable
from mpitrain.strategies.strategy import Strategy
from mpitrain.training.run.folder import RunFolder
from mpitrain.training.setup import Setup

log = logging.getLogger(__name__)

DEFAULT_AGE = 5
"""In epochs or in intervals, whichever are longer."""
NAMED_IN_LOG = 10


class Sampler:
    """`comm` holds the training ranks."""

    def __init__(
        self,
        setup: Setup,
        comm: Comm,
        timers: Timers,
        folder: RunFolder,
        loader: Loader,
        sweep: Sweep,
        scorers: Scorers,
        arrays: Mapping[str, np.ndarray],
    ) -> None:
        """Collective."""
        self._setup, self._comm, self._timers, self._folder = setup, comm, timers, folder
        self._loader, self._sweep, self._scorers = loader, sweep, scorers
        config, corpus, usable = setup.config, setup.corpus, setup.planner.usable
        self._config, self._state = config.sampling, setup.state
        columns = corpus.labels[usable], corpus.recordings[usable], corpus.originals[usable]
        self._drawer = Drawer(config.batch, *columns, pairs=bool(config.loss.dplda.weight))
        self._probe = Probe(config, setup.planner, sweep, comm)
        longer = max(math.ceil(len(usable) / config.batch.size), self._config.interval)
        self._table = ScoreTable(len(usable), self._config.max_age or DEFAULT_AGE * longer, arrays)
        self._renew_rates()

    def _renew_rates(self) -> None:
        step, drawer = self._state.step - self._state.step % self._config.interval, self._drawer
        scores, rates = self._table.fresh(step), np.empty(len(drawer.shares))
        fresh = np.isfinite(scores)
        self._scored_at = np.where(fresh, self._table.steps, UNSCORED)
        if self._comm.rank == 0:
            rates = rates_for(scores, drawer.shares, self._config)
        self._comm.broadcast(rates)
        self._comm.broadcast(self._scored_at)
        drawer.use(rates)
        self._fresh_share = float(fresh.mean())
        self._mean_step = float(self._table.steps[fresh].mean()) if fresh.any() else None
        self._sample_size = effective_sample_size(drawer.shares * rates)

    def _plan(self, step: int) -> Plan:
        planner = self._setup.planner
        draw = self._drawer.draw(np.random.default_rng([self._setup.config.seed, step, 0, DRAWS]))
        plan = planner.plan_for(step, planner.usable[draw.rows], draw.weights, pair_weights=draw.pair_weights)
        return self._sweep.with_scored_crops(plan, self._scored_at[self._sweep.rows(plan)])

    def batches(self, rows: range) -> Iterator[Batch]:
        """Loaded ahead only to the end of an interval, since the next one's rates are not known yet."""
        while True:
            step, interval = self._state.step, self._config.interval
            steps = range(step + 1, step - step % interval + interval + 1)
            yield from self._loader.batches(map(self._plan, steps), rows)
            self._loader.close()

    def metrics(self) -> dict[str, float | None]:
        """For the line of the step that is being taken."""
        age = None if self._mean_step is None else self._state.step - self._mean_step
        return {"effective_sample_size": self._sample_size, "score_age": age}

    def arrays(self) -> Weights:
        return self._table.arrays()

    def after_step(self, strategy: Strategy) -> None:
        """Collective."""
        step, timers = self._state.step, self._timers
        with timers("sampling"):
            self._scorers.poll()
            if step % self._config.interval:
                return
            weights = strategy.weights()
            margin = schedules.margin(
                self._setup.config.loss.multiclass, step + 1, self._state.schedule_steps
            )
            self._scorers.offer(weights, step, margin)
        with timers("probe"):
            found = self._probe.run(weights, step, margin, self._drawer.rates, self._scored_at)
        results = self._scorers.take() if self._config.scorers else self._score(weights, margin)
        with timers("sampling"):
            self._note_broken(self._table.add(results))
            self._renew_rates()
            self._record(sum(len(result.rows) for result in results), found)

    def _score(self, weights: Weights, margin: float) -> list[Scored]:
        """The next stretch of the sweep, shared among the training ranks. Rank 0 gets the results."""
        comm, sweep, step, interval = self._comm, self._sweep, self._state.step, self._config.interval
        wanted = self._config.utterances or interval * self._setup.config.batch.size
        count = min(math.ceil(wanted / UTTERANCES_A_TASK), len(sweep.tasks))
        stretch = (np.arange(count) + (step // interval - 1) * count) % len(sweep.tasks)
        with self._timers("score"):
            sweep.norms.use(weights)
            own = [sweep.score(task, step, margin) for task in stretch[comm.rank :: comm.size]]
            return [Scored(*result) for part in comm.gather(own) for result in part]

    def _note_broken(self, rows: list[int]) -> None:
        if rows:
            ids = [self._setup.corpus.id(index) for index in self._setup.planner.usable[rows]]
            self._folder.record("non_finite_score", self._state.step, {"utterances": ids})
            message = "step %d: %d scores are not finite, and count as missing. Their utterances: %s"
            log.warning(message, self._state.step, len(ids), " ".join(ids[:NAMED_IN_LOG]))

    def _record(self, scored: int, found: Variances | None) -> None:
        step, values = self._state.step, {"scored": scored, "fresh_share": self._fresh_share}
        text = f"{scored:,} new, {self._fresh_share:.0%} fresh"
        if self._mean_step is not None:
            text += f", mean age {step - self._mean_step:.0f}"
        text += f"  effective sample size {self._sample_size:.0%}"
        if found:
            values |= {f"variance_{name}": value for name, value in found._asdict().items()}
            text += "  variance: uniform {:.3g}, ideal {:.3g}, in use {:.3g}".format(*found)
        self._folder.record("scores", step, values)
        log.info("scores at step %d: %s", step, text)
