"""Importance sampling as the training ranks run it.

The rates change only after every `sampling.interval` steps. Rank 0 computes them and the others copy them,
so all draw the same batches, and a checkpoint's scores decide the rest of its interval.
"""

import logging
import math
from collections.abc import Iterator, Mapping

import numpy as np

from mpitrain.comm import Comm
from mpitrain.data.loader import Batch, Loader
from mpitrain.data.plan import Plan
from mpitrain.importance.draw import Drawer
from mpitrain.importance.proposal import effective_sample_size, rates_for
from mpitrain.importance.scorers import Scorers
from mpitrain.importance.sweep import UTTERANCES_A_TASK, Scored, Sweep
from mpitrain.importance.table import ScoreTable, estimate_variances
from mpitrain.optim import schedules
from mpitrain.parallel.strategy import Strategy
from mpitrain.parameters import Weights
from mpitrain.timers import Timers
from mpitrain.training.folder import RunFolder
from mpitrain.training.setup import Setup

log = logging.getLogger(__name__)

DRAWS = 102
"""Keeps the draws' random numbers apart from those of the plan."""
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
        columns = (column[usable] for column in (corpus.labels, corpus.recordings, corpus.originals))
        self._drawer = Drawer(config.batch, *columns, pairs=bool(config.loss.dplda.weight))
        longer = max(math.ceil(len(usable) / config.batch.size), self._config.interval)
        self._table = ScoreTable(len(usable), self._config.max_age or DEFAULT_AGE * longer, arrays)
        self._renew_rates()

    def _renew_rates(self) -> None:
        step, drawer = self._state.step - self._state.step % self._config.interval, self._drawer
        scores, rates = self._table.fresh(step), np.empty(len(drawer.shares))
        if self._comm.rank == 0:
            rates = rates_for(scores, drawer.shares, self._config)
        self._comm.broadcast(rates)
        drawer.use(rates)
        fresh = np.isfinite(scores)
        self._fresh_share = float(fresh.mean())
        self._scored_at = float(self._table.steps[fresh].mean()) if fresh.any() else None
        self._sample_size = effective_sample_size(drawer.shares * rates)

    def _plan(self, step: int) -> Plan:
        planner = self._setup.planner
        draw = self._drawer.draw(np.random.default_rng([self._setup.config.seed, step, 0, DRAWS]))
        return planner.plan_for(step, planner.usable[draw.rows], draw.weights, pair_weights=draw.pair_weights)

    def batches(self, rows: range) -> Iterator[Batch]:
        """Loaded ahead only to the end of an interval, since the next one's rates are not known yet."""
        while True:
            step, interval = self._state.step, self._config.interval
            steps = range(step + 1, step - step % interval + interval + 1)
            yield from self._loader.batches(map(self._plan, steps), rows)
            self._loader.close()

    def metrics(self) -> dict[str, float | None]:
        """For the line of the step that is being taken."""
        age = None if self._scored_at is None else self._state.step - self._scored_at
        return {"effective_sample_size": self._sample_size, "score_age": age}

    def arrays(self) -> Weights:
        return self._table.arrays()

    def after_step(self, strategy: Strategy) -> None:
        """Collective."""
        state, config = self._state, self._setup.config
        with self._timers("sampling"):
            self._scorers.poll()
        if state.step % self._config.interval:
            return
        margin = schedules.margin(config.loss.multiclass, state.step + 1, state.schedule_steps)
        results = [] if self._config.scorers else self._score(strategy.weights(), margin)
        with self._timers("sampling"):
            if self._config.scorers:
                self._scorers.offer(strategy.weights(), state.step, margin)
                results = self._scorers.take()
            self._take(results)

    def _score(self, weights: Weights, margin: float) -> list[Scored]:
        """The next stretch of the sweep, shared among the training ranks. Rank 0 gets the results."""
        comm, sweep, step, interval = self._comm, self._sweep, self._state.step, self._config.interval
        wanted = self._config.utterances or interval * self._setup.config.batch.size
        count = min(math.ceil(wanted / UTTERANCES_A_TASK), len(sweep.tasks))
        stretch = range((step // interval - 1) * count, step // interval * count)
        with self._timers("score"):
            sweep.norms.use(weights)
            own = [
                sweep.score(task % len(sweep.tasks), step, margin) for task in stretch[comm.rank :: comm.size]
            ]
            # Sorted, so that the sums over them do not depend on the number of ranks.
            return sorted(Scored(*result) for part in comm.gather(own) for result in part)

    def _take(self, results: list[Scored]) -> None:
        setup, step = self._setup, self._state.step
        found = estimate_variances(results, self._drawer.rates)
        if broken := self._table.add(results):
            ids = [setup.corpus.id(index) for index in setup.planner.usable[broken]]
            self._folder.record("non_finite_score", step, {"utterances": ids})
            message = "step %d: %d scores are not finite, and count as missing. Their utterances: %s"
            log.warning(message, step, len(ids), " ".join(ids[:NAMED_IN_LOG]))
        self._renew_rates()
        scored = sum(len(result.rows) for result in results)
        values = {f"variance_{name}": value for name, value in found._asdict().items()} if found else {}
        self._folder.record("scores", step, {"scored": scored, "fresh_share": self._fresh_share} | values)
        text = f"{scored:,} new, {self._fresh_share:.0%} fresh"
        if self._scored_at is not None:
            text += f", mean age {step - self._scored_at:.0f}"
        text += f"  effective sample size {self._sample_size:.0%}"
        if found:
            text += (
                f"  variance: uniform {found.uniform:.3g}, in use {found.in_use:.3g}, ideal {found.ideal:.3g}"
            )
        log.info("scores at step %d: %s", step, text)
