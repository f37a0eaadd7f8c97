"""`mpitrain verify` and `mpitrain identify`. What can be checked is checked before TensorFlow starts."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mpitrain.errors import InputError
from mpitrain.inference.folder import read_model
from mpitrain.inference.model import Model
from mpitrain.scoring.decisions import Identification, Rule, Verification
from mpitrain.scoring.gallery import require_gallery
from mpitrain.scoring.system import choose_method


@dataclass(frozen=True)
class ModelOptions:
    """The options that both commands have."""

    model: Path
    method: str | None
    backend: Path | None
    calibration: Path | None
    allow_code: bool

    def load(self, command: str, files: Sequence[Path], rule: Rule) -> Model:
        stored = read_model(self.model, self.allow_code)
        if self.method in (None, "dplda") and not self.backend:
            stored.refuse_piggyback(self.model, command)
        method = choose_method(self.method, stored.weights, stored.scoring_method, self.backend)
        rule.check(bool(method.adapted), bool(self.calibration))
        for file in files:
            if not file.exists():
                raise InputError(f"{file}: no such file. Give an audio file.")
        return Model(self.model, **{name: value for name, value in vars(self).items() if name != "model"})


def verify(options: ModelOptions, a: Path, b: Path, rule: Rule) -> Verification:
    return options.load("verify", [a, b], rule).verify(a, b, **vars(rule))


def identify(
    options: ModelOptions, path: Path, files: Sequence[Path], rule: Rule, top: int
) -> list[Identification]:
    require_gallery(path)
    gallery = options.load("identify", files, rule).gallery(path)
    return [gallery.identify(file, top=top, **vars(rule)) for file in files]
