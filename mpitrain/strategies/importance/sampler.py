"""Importance sampling as a `Stepper`.

The rates change only after every `sampling.interval` steps. Rank 0 computes them and the others copy them,
so all draw the same batches, and a checkpoint's scores decide the rest of its interval.
"""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from mpitrain.batches.loader import Batch
from mpitrain.batches.plan import Plan
from mpitrain.errors import Failure
from mpitrain.optim import schedules
from mpitrain.optim.parameters import Arrays, Weights
from mpitrain.strategies.importance.draw import Drawer
from mpitrain.strategies.importance.probe import Probe
from mpitrain.strategies.importance.proposal import Variances, effective_sample_size, rates_for
from mpitrain.strategies.importance.scorers import Scorers, serve
from mpitrain.strategies.importance.sweep import DRAWS, UNSCORED, UTTERANCES_PER_TASK, Scored, Sweep
from mpitrain.strategies.importance.table import ScoreTable
from mpitrain.strategies.stepper import Rank, Step, Stepper, Task, Timings
from mpitrain.strategies.synchronous import Synchronous, load_ahead

log = logging.getLogger(__name__)

DEFAULT_AGE = 5
"""In epochs or in intervals, whichever are longer."""
NAMED_IN_LOG = 10


def run_with_importance(
    task: Task, rank: Rank, arrays: Weights, strategy: type[Synchronous], loop: Callable[[Stepper], None]
) -> None:
    config, everyone = task.config, rank.comm
    trainers = everyone.size - config.sampling.scorers
    sweep = Sweep(config, task.network, task.planner, rank.loader)
    comm = everyone.split(everyone.rank >= trainers)
    ended = None
    if everyone.rank >= trainers:
        serve(everyone, trainers, sweep, task.steps_done, rank.stop_requests)
    else:
        log.info("Importance sampling. Ranks that only score: %d.", config.sampling.scorers)
        scorers = Scorers(everyone, trainers, sweep.norms.layout, rank.stop_requests)
        sampler = Sampler(task, replace(rank, comm=comm), arrays, strategy, sweep, scorers)
        try:
            loop(sampler)
        except Failure as failure:
            if not failure.everywhere:
                raise  # This aborts the job, and the scorers with it.
            sampler.dismiss_scorers()
            ended = failure
    with everyone.together():  # The scorers must raise it too, or they would go on to write the model.
        if ended:
            raise ended


class Sampler(Stepper):
    """Feeds a synchronous strategy with the batches that it draws. `rank.comm` holds the training ranks."""

    def __init__(
        self,
        task: Task,
        rank: Rank,
        arrays: Weights,
        strategy: type[Synchronous],
        sweep: Sweep,
        scorers: Scorers,
    ) -> None:
        self.task, self.comm, self._rank, self._sweep, self._scorers = task, rank.comm, rank, sweep, scorers
        config, corpus, usable = task.config, task.corpus, task.planner.usable
        self._config, self._steps_done = config.sampling, task.steps_done
        columns = corpus.labels[usable], corpus.recordings[usable], corpus.originals[usable]
        self._drawer = Drawer(config.batch, *columns, pairs=bool(config.loss.dplda.weight))
        self._probe = Probe(config, task.planner, sweep, rank.comm)
        longer = max(math.ceil(len(usable) / config.batch.size), self._config.interval)
        self._table = ScoreTable(len(usable), self._config.max_age or DEFAULT_AGE * longer, arrays)
        self._renew_rates()
        self._strategy = strategy(task, rank, arrays, self._batches)

    def _renew_rates(self) -> None:
        step, drawer = self._steps_done - self._steps_done % self._config.interval, self._drawer
        scores, rates = self._table.fresh(step), np.empty(len(drawer.shares))
        fresh = np.isfinite(scores)
        self._scored_at = np.where(fresh, self._table.steps, UNSCORED)
        if self.comm.rank == 0:
            rates = rates_for(scores, drawer.shares, self._config)
        self.comm.broadcast(rates)
        self.comm.broadcast(self._scored_at)
        drawer.use(rates)
        self._fresh_share = float(fresh.mean())
        self._mean_step = float(self._table.steps[fresh].mean()) if fresh.any() else None
        self._sample_size = effective_sample_size(drawer.shares * rates)

    def _plan(self, step: int) -> Plan:
        planner = self.task.planner
        draw = self._drawer.draw(np.random.default_rng([self.task.config.seed, step, 0, DRAWS]))
        plan = planner.plan_for(step, planner.usable[draw.rows], draw.weights, pair_weights=draw.pair_weights)
        return self._sweep.with_scored_crops(plan, self._scored_at[self._sweep.rows(plan)])

    def _batches(self, rows: range) -> Iterator[Batch]:
        """Loaded ahead only to the end of an interval, since the next one's rates are not known yet."""
        while True:
            step, interval = self._steps_done, self._config.interval
            steps = range(step + 1, step - step % interval + interval + 1)
            yield from load_ahead(self.task, self._rank, map(self._plan, steps), rows)
            self._rank.loader.close()

    def step(self, step: int, rate: float, margin: float) -> Step:
        age = None if self._mean_step is None else self._steps_done - self._mean_step
        metrics = {"effective_sample_size": self._sample_size, "score_age": age}
        return self._strategy.step(step, rate, margin)._replace(metrics=metrics)

    def weights(self) -> Weights:
        return self._strategy.weights()

    def gather_state(self) -> Arrays:
        return self._strategy.gather_state() | self._table.arrays()

    def load_state(self, arrays: Mapping[str, np.ndarray]) -> None:
        self._strategy.load_state(arrays)

    def timings(self, last: bool) -> Timings:
        if last:
            self.dismiss_scorers()  # Their last answer has their final timers.
        return self._strategy.timings(last) + self._scorers.timings()

    def dismiss_scorers(self) -> None:
        self._scorers.dismiss(self._steps_done)

    def after_step(self, step: int) -> None:
        self._steps_done, timers = step, self._rank.timers
        with timers("sampling"):
            self._scorers.poll()
            if step % self._config.interval:
                return
            weights = self.weights()
            margin = schedules.margin(self.task.config.loss.multiclass, step + 1, self.task.schedule_steps)
            self._scorers.offer(weights, step, margin)
        with timers("probe"):
            found = self._probe.run(weights, step, margin, self._drawer.rates, self._scored_at)
        results = self._scorers.take() if self._config.scorers else self._score(weights, margin)
        with timers("sampling"):
            self._note_non_finite(self._table.add(results))
            self._renew_rates()
            self._record(sum(len(result.rows) for result in results), found)

    def _score(self, weights: Weights, margin: float) -> list[Scored]:
        """The next stretch of the sweep, shared among the training ranks. Rank 0 gets the results."""
        comm, sweep, step, interval = self.comm, self._sweep, self._steps_done, self._config.interval
        wanted = self._config.utterances or interval * self.task.config.batch.size
        count = min(math.ceil(wanted / UTTERANCES_PER_TASK), len(sweep.tasks))
        stretch = (np.arange(count) + (step // interval - 1) * count) % len(sweep.tasks)
        with self._rank.timers("score"):
            sweep.norms.use(weights)
            own = [sweep.score(task, step, margin) for task in stretch[comm.rank :: comm.size]]
            return [Scored(*result) for part in comm.gather(own) for result in part]

    def _note_non_finite(self, rows: list[int]) -> None:
        if rows:
            ids = [self.task.corpus.id(index) for index in self.task.planner.usable[rows]]
            self._rank.record("non_finite_score", self._steps_done, {"utterances": ids})
            message = "step %d: %d scores are not finite, and count as missing. Their utterances: %s"
            log.warning(message, self._steps_done, len(ids), " ".join(ids[:NAMED_IN_LOG]))

    def _record(self, scored: int, found: Variances | None) -> None:
        step, values = self._steps_done, {"scored": scored, "fresh_share": self._fresh_share}
        text = f"{scored:,} new, {self._fresh_share:.0%} fresh"
        if self._mean_step is not None:
            text += f", mean age {step - self._mean_step:.0f}"
        text += f"  effective sample size {self._sample_size:.0%}"
        if found:
            values |= {f"variance_{name}": value for name, value in found._asdict().items()}
            text += "  variance: uniform {:.3g}, ideal {:.3g}, in use {:.3g}".format(*found)
        self._rank.record("scores", step, values)
        log.info("scores at step %d: %s", step, text)
