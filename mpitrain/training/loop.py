"""The steps of a run, and what happens between them: checks, plateaus, rollbacks and checkpoints."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mpitrain.data.bad import BadList, BadUtterance
from mpitrain.data.loader import OUTAGE, Batch
from mpitrain.errors import Failure, InputError, Stopped
from mpitrain.job.activity import activity
from mpitrain.job.comm import Comm
from mpitrain.job.stopping import StopRequests
from mpitrain.job.timers import Timers
from mpitrain.optim import schedules
from mpitrain.optim.parameters import Weights
from mpitrain.strategies.strategy import Outcome, Strategy
from mpitrain.training.progress import Progress
from mpitrain.training.run.folder import RunFolder
from mpitrain.training.setup import Setup
from mpitrain.training.timing_log import TimingLog

log = logging.getLogger(__name__)


class Work(NamedTuple):
    """What a step did."""

    outcome: Outcome
    stop: str | None
    utterances: np.ndarray
    """Those that the log names if the outcome is not finite."""
    metrics: dict[str, Any]
    """More keys for the step's line in metrics.jsonl."""


@dataclass
class Loop:
    setup: Setup
    comm: Comm
    timers: Timers
    strategy: Strategy
    folder: RunFolder
    stop_requests: StopRequests
    timing: TimingLog

    def __post_init__(self) -> None:
        self.config, self.state = self.setup.config, self.setup.state
        self._bad: BadList | None = None
        self._progressed = False
        self._new_lengths = set(self.setup.planner.lengths)

    def run(self, batches: Iterator[Batch]) -> None:
        """Train to the last step, or raise Stopped after a checkpoint."""
        setup, state, train = self.setup, self.state, self.config.train
        with ExitStack() as stack:
            progress = None
            if self.comm.rank == 0:
                bar = Progress(self.folder.path, state.step + 1, setup.steps, setup.segments, train.log_every)
                progress = stack.enter_context(bar)
            with self.comm.together():
                if self.comm.rank == 0:
                    self._bad = BadList(self.folder.path, setup.corpus, self.config.data.max_bad_share)
                    self._bad.add(setup.planner.skipped)
            if state.step == 0:
                if setup.steps == 0:
                    self._check()
                self._save(regular=True)
            while state.step < setup.steps and not state.converged:
                outcome, stop = self._step(batches)
                if progress:
                    progress.update(state.step, outcome.loss, self.timers.last("step"))
                self._after_step(stop)

    def _step(self, batches: Iterator[Batch]) -> tuple[Outcome, str | None]:
        config, state, timers = self.config, self.state, self.timers
        step = state.step + 1
        rate = state.rate_factor * schedules.learning_rate(config.optim, step, state.schedule_steps)
        margin = schedules.margin(config.loss.multiclass, step, state.schedule_steps)
        compiles = self._compiles(step)
        timers.begin_step(step, compiles)
        with timers("step"), ExitStack() as stack:
            if compiles:
                stack.enter_context(activity.long_job())
            outcome, stop, utterances, metrics = self._work(batches, step, rate, margin)
        self._progressed |= outcome.finite
        self._require_progress(stop)
        state.step = step
        values = outcome._asdict() | {"lr": rate, "seconds": timers.last("step")} | metrics
        for head, settings in config.loss:
            if not settings.weight:
                values[f"loss_{head}"] = None
        self.folder.record("step", step, values)
        state.skips_in_a_row = 0 if outcome.finite else state.skips_in_a_row + 1
        if not outcome.finite:
            self._note_skip(utterances)
        elif state.regular[-1] == step - 1:
            state.sound_step = step - 1
        return outcome, stop

    def _work(self, batches: Iterator[Batch], step: int, rate: float, margin: float) -> Work:
        """A subclass replaces this to take its steps in another way."""
        with self.timers("batch"):
            batch = next(batches)
        with self.timers("sync"):
            stop = self._sync(step, batch)
        return Work(self.strategy.step(batch, rate, margin), stop, batch.plan.utterances, {})

    def _compiles(self, step: int) -> bool:
        """Whether this is the job's first step with its crop length."""
        before = len(self._new_lengths)
        if before:
            self._new_lengths.discard(self.setup.planner.frames(step))
        return len(self._new_lengths) < before

    def _sync(self, step: int, batch: Batch) -> str | None:
        """Check that all ranks hold the same batch. Returns the reason to stop, if any rank has one."""
        comm, reason = self.comm, self.stop_requests.reason()
        mine = np.array(
            [[step, batch.plan.digest(), bool(reason or batch.problems or batch.outage)]], np.int64
        )
        everyone = comm.allgather_rows(mine, [1] * comm.size)
        for rank in np.flatnonzero((everyone[:, :2] != everyone[0, :2]).any(1)):
            raise Failure(
                f"rank {rank} on {comm.hosts[rank]} holds another batch than rank 0 at step {step}. "
                "Check that all ranks have the same data and the same version of numpy.",
                everywhere=True,
            )
        if not everyone[:, 2].any():
            return None
        reasons, problems, outages = zip(*comm.collect([reason, batch.problems, batch.outage]), strict=True)
        if outage := next(filter(None, outages), None):
            # Before the step, so that the next job takes it with the planned data.
            self._require_progress(outage)
            self._save(regular=False)
            raise self._stopped(outage)
        with comm.together():
            if self._bad is not None:
                self._bad.add([BadUtterance(*problem) for found in problems for problem in found])
        return next(filter(None, reasons), None)

    def _after_step(self, stop: str | None) -> None:
        state, train = self.state, self.config.train
        last, best = state.step == self.setup.steps, state.best_step
        if state.skips_in_a_row >= train.max_skips:
            self._roll_back()
        if last or state.step % train.check_every == 0:
            self._check()
        last, regular = last or state.converged, state.step % train.checkpoint_every == 0
        if last or regular or stop or state.best_step != best:
            self._save(regular)
        if not last and (stop or state.step % train.timing_every == 0):
            self.timing.report()
        if stop and not last:
            raise self._stopped(stop)

    def _stopped(self, reason: str) -> Stopped:
        return Stopped(
            f"Stopped by {reason} at step {self.state.step}, with a checkpoint. The same command goes on.",
            everywhere=True,
        )

    def _require_progress(self, stop: str | None) -> None:
        """Status 75 asks for a requeue, which would never end if the data is gone for good."""
        if stop and stop.startswith(OUTAGE) and not self._progressed:
            raise InputError(
                f"{self.setup.corpus.path}: this job could not take a step, because of {stop}. "
                "Restore the files, and the same command goes on.",
                everywhere=True,
            )

    def _save(self, regular: bool) -> None:
        state, train = self.state, self.config.train
        if regular:
            state.regular = [*state.regular, state.step][
                -(train.average if train.final == "average" else 1) :
            ]
        with self.timers("checkpoint"):
            arrays = self._arrays()
            with self.comm.together():
                self.folder.save(state, arrays)

    def _arrays(self) -> Weights:
        """What a checkpoint holds. Collective."""
        return self.strategy.gather_state() | self.setup.fixed

    def _check(self) -> None:
        state, optim = self.state, self.config.optim
        if self.setup.dev_check is None:
            return
        with self.timers("check"):
            result = self.setup.dev_check.run(self.comm, self.strategy.weights())
        # Ranks on different processors may differ in the last bit, and must still decide alike.
        loss = self.comm.share(result.loss)
        self.folder.record("check", state.step, result._asdict())
        log.info("dev check at step %d: %s", state.step, result)
        if loss is not None and (state.best_loss is None or loss < state.best_loss):
            state.best_step, state.best_loss, state.stale_checks = state.step, loss, 0
        elif optim.schedule == "plateau" and state.step % self.config.train.check_every == 0:
            state.stale_checks += 1
            if state.stale_checks >= optim.patience:
                self._leave_plateau()

    def _leave_plateau(self) -> None:
        state, optim = self.state, self.config.optim
        state.stale_checks = 0
        self._go_back("restore", state.best_step, f"No better dev loss in {optim.patience} checks")
        if state.rate_factor * schedules.peak_rate(optim) < schedules.final_rate(optim):
            state.converged = True
            log.info("The rate is below its minimum, %g: training ends here.", schedules.final_rate(optim))

    def _note_skip(self, utterances: np.ndarray) -> None:
        if self.comm.rank == 0:
            ids = list(dict.fromkeys(self.setup.corpus.id(index) for index in utterances))
            self.folder.record("skip", self.state.step, {"utterances": ids})
            message = "step %d is skipped: its loss or gradient is not finite. Its utterances: %s"
            log.warning(message, self.state.step, " ".join(ids))

    def _roll_back(self) -> None:
        state, train = self.state, self.config.train
        if state.rollbacks >= train.max_rollbacks:
            raise Failure(
                f"step {state.step}: the loss or gradient is still not finite, and the rollbacks "
                f"(train.max_rollbacks: {train.max_rollbacks}) are used up. The checkpoints are whole.\n"
                "Run `mpitrain validate` on the data, whose utterances the log names. If it is sound, set "
                "train.precision: float32, or start a new run with a lower optim.lr or with optim.clip.",
                everywhere=True,
            )
        state.rollbacks += 1
        state.skips_in_a_row = 0
        self._go_back("rollback", state.sound_step, f"{train.max_skips} steps in a row were not finite")

    def _go_back(self, event: str, step: int | None, cause: str) -> None:
        """Take the arrays of a checkpoint and halve the rate. The step, and so the batches, go on."""
        arrays = {}
        if self.comm.rank == 0 and step is not None:
            try:
                arrays = self.folder.checkpoints.load(step).arrays
            except InputError as error:
                log.warning("%s The weights stay as they are.", error)
        if self.comm.share(bool(arrays)):
            self.strategy.load_state(arrays)
            log.info("%s: back to the weights of step %d, at half the rate.", cause, step)
        self.state.rate_factor /= 2
        self.folder.record(event, self.state.step, {"to": step, "rate_factor": self.state.rate_factor})
