"""The keys of importance sampling."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from mpitrain.config.section import Section

GROUPS = {"all": ("frames", "segment", "multiclass"), "last": ("segment", "multiclass")}
"""The parameter groups behind each value of sampling.layers."""


class SamplingConfig(Section):
    kind: Literal["uniform", "importance"] = "uniform"
    """importance draws utterances by their gradient norm, and weighs their loss to match."""
    scorers: NonNegativeInt = 0
    """The number of ranks, counted from the last, that only score utterances. 0: the training ranks score,
    and the run is exactly repeatable."""
    layers: Literal["all", "last"] = "all"
    """The layers whose gradient norm is the score. last: only those after pooling, which is cheaper."""
    interval: PositiveInt = 50
    """Steps between updates of the sampling probabilities. Scorers fetch the parameters at each update;
    without scorers, training pauses to score."""
    utterances: PositiveInt | None = None
    """Utterances that the training ranks score per interval. null: as many as one interval trains on."""
    smoothing: PositiveFloat = 0.5
    """Added to every score, as a multiple of their mean."""
    max_age: PositiveInt | None = None
    """Steps after which a score counts as missing. null: five epochs, or five intervals if that is more."""
    min_fresh: Annotated[float, Field(ge=0, le=1)] = 0.1
    """Sample uniformly until this fraction of the utterances has a fresh score."""
    max_weight: Annotated[float, Field(gt=1)] = 10.0
    """Loss weights stay between 1 / max_weight and max_weight, which also bounds the sampling rates."""
    probe: NonNegativeInt = 128
    """Utterances used to estimate the gradient's variance at each interval. 0: no estimate."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.scorers and self.kind == "uniform":
            raise ValueError("sampling.scorers: uniform sampling needs none. Set sampling.kind: importance.")
        if self.scorers and self.max_age is not None and self.max_age < self.interval:
            raise ValueError(
                "sampling.max_age: scorers' scores arrive an interval old, so none would count. "
                f"Raise it to {self.interval} or more."
            )
        return self
