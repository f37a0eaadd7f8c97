"""The keys of asynchronous training: the parameter server's, and the simulator's."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from mpitrain.config.section import Section

Spread = Annotated[float, Field(ge=0, le=10)]


class ServerConfig(Section):
    """The parameter server of asgd, sasgd and fasgd. The other strategies ignore this section."""

    softsync: PositiveInt | None = None
    """n of n-softsync: an update waits for ⌊workers / n⌋ gradients. null: each is applied at once."""
    max_staleness: NonNegativeInt | None = None
    """Drop a gradient computed from parameters more than this many updates old. null: no limit."""
    fetch_every: PositiveInt = 1
    """A worker fetches the parameters for every k-th gradient only."""
    push_every: PositiveInt = 1
    """A worker pushes every k-th gradient only. For each skipped one, the server reuses its last."""
    fetch_cost: NonNegativeFloat = 0.0
    """Fetch with probability 1 / (1 + cost / (m + 0.0001)), where m is the mean absolute gradient."""
    push_cost: NonNegativeFloat = 0.0
    """As fetch_cost, for pushes."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for kind, every, cost in (
            ("fetch", self.fetch_every, self.fetch_cost),
            ("push", self.push_every, self.push_cost),
        ):
            if every > 1 and cost:
                raise ValueError(f"server.{kind}_cost: server.{kind}_every is set too. Keep one of them.")
        return self

    @property
    def skips_fetches(self) -> bool:
        return self.fetch_every > 1 or self.fetch_cost > 0

    @property
    def skips_pushes(self) -> bool:
        return self.push_every > 1 or self.push_cost > 0

    def quorum(self, workers: int) -> int:
        """The number of gradients that one update waits for."""
        return workers // (self.softsync or workers)


class SimulateConfig(Section):
    """The cluster that `mpitrain simulate` models. `mpitrain train` ignores this section."""

    workers: PositiveInt = 4
    """The number of simulated workers, not counting the server."""
    dispatcher: Literal["speeds", "priorities"] = "speeds"
    """Which worker pushes next. speeds: the first to finish. priorities: one drawn by its priority."""
    priorities: tuple[PositiveFloat, ...] = ()
    """The priorities of the first workers. The remaining workers have priority 1."""
    seconds: PositiveFloat = 1.0
    """The median seconds per gradient of a typical worker."""
    spread: Spread = 0.0
    """How speeds differ between workers: the standard deviation of their logarithm."""
    jitter: Spread = 0.1
    """How one worker's times vary between gradients: the standard deviation of their logarithm."""
    stragglers: NonNegativeInt = 0
    """The number of workers, counted from the last, that are slower by simulate.slowdown."""
    slowdown: PositiveFloat = 5.0
    """Multiplies a straggler's times."""
    server_seconds: NonNegativeFloat = 0.0
    """The server's time to apply one gradient."""
    link_gbit: PositiveFloat | None = None
    """Gbit/s of the server's link, which carries one push or fetch at a time. null: they take no time."""
    replay: Annotated[str, Field(min_length=1)] | None = None
    """An asynchronous run's directory. Its workers and order of arrival replace the keys above."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key, count in ("priorities", len(self.priorities)), ("stragglers", self.stragglers):
            if count > self.workers:
                raise ValueError(
                    f"simulate.{key}: {count} are more than the {self.workers} workers. "
                    "Give fewer, or raise simulate.workers."
                )
        if self.priorities and self.dispatcher != "priorities":
            raise ValueError("simulate.priorities: they need simulate.dispatcher: priorities. Set that too.")
        return self
