"""The keys of importance sampling."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from mpitrain.config.section import Section

GROUPS = {"all": ("frames", "segment", "multiclass"), "last": ("segment", "multiclass")}
"""The parameter groups whose gradient each choice of layers takes."""


class SamplingConfig(Section):
    kind: Literal["uniform", "importance"] = "uniform"
    """importance draws utterances by their gradient norm, and weighs their loss to match."""
    scorers: NonNegativeInt = 0
    """So many of the last ranks only score. 0: the training ranks do, and the run repeats exactly."""
    layers: Literal["all", "last"] = "all"
    """Whose gradient norm is the score. last: the layers after pooling, which is cheaper."""
    interval: PositiveInt = 50
    """Steps between new rates. Scorers fetch the parameters then; with none, training stops to score."""
    utterances: PositiveInt | None = None
    """How many the training ranks score each time, at most all. null: as many as an interval trains on."""
    smoothing: PositiveFloat = 0.5
    """Added to every score, as a multiple of their mean."""
    max_age: PositiveInt | None = None
    """Steps after which a score counts as missing. null: five epochs, or five intervals if that is more."""
    min_fresh: Annotated[float, Field(ge=0, le=1)] = 0.1
    """Draw uniformly while a smaller share of the utterances has a score."""
    max_weight: Annotated[float, Field(gt=1)] = 10.0
    """The cap on a loss weight and on its inverse, which is how much more often an utterance is drawn."""
    probe: NonNegativeInt = 128
    """Utterances from which the training ranks estimate the variances at each interval. 0: no estimate."""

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
