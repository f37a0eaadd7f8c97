"""Kaldi's mfcc.conf and fbank.conf as front-end settings."""

from pathlib import Path
from typing import Any, Literal

from pydantic import ValidationError

from mpitrain.config.features import FeaturesConfig
from mpitrain.errors import InputError
from mpitrain.frontend.record import LATER_SETTINGS
from mpitrain.kaldi.tables import read_lines

SETTINGS = {
    "sample-frequency": "sample_rate",
    "num-mel-bins": "bins",
    "num-ceps": "cepstra",
    "cepstral-lifter": "lifter",
    "use-energy": "use_energy",
    "low-freq": "low_hz",
    "high-freq": "high_hz",
    "frame-length": "frame_length_ms",
    "frame-shift": "frame_shift_ms",
    "window-type": "window",
    "preemphasis-coefficient": "preemphasis",
    "remove-dc-offset": "remove_dc",
    "snip-edges": "snip_edges",
}
DEFAULT_ONLY = {
    "blackman-coeff": 0.42,
    "energy-floor": 0,
    "raw-energy": True,
    "round-to-power-of-two": True,
    "subtract-mean": False,
    "use-log-fbank": True,
    "use-power": True,
    "vtln-warp": 1,
}
IGNORED = {
    "allow-downsample",
    "allow-upsample",
    "debug-mel",
    "dither",
    "max-feature-vectors",
    "min-duration",
    "verbose",
    "vtln-high",
    "vtln-low",
}
BOOLEANS = {"": True, "true": True, "t": True, "false": False, "f": False}


def _value(text: str) -> bool | float | str:
    try:
        return float(text)
    except ValueError:
        return BOOLEANS.get(text.lower(), text)


def _kind(path: Path, values: dict[str, Any], fallback: Literal["fbank", "mfcc"]) -> str:
    """The file does not say which program it is for, but its options or its name usually do."""
    if "cepstra" in values or "lifter" in values or "mfcc" in path.name.lower():
        return "mfcc"
    return "fbank" if "fbank" in path.name.lower() else fallback


def _cannot(option: str) -> str:
    return (
        f"mpitrain cannot compute features with {option[:60]!r}. Leave features.kaldi_conf out, and the "
        "model will take stored features only."
    )


def read_kaldi_conf(path: Path, settings: FeaturesConfig) -> FeaturesConfig:
    """`settings` with the file's options, and Kaldi's defaults for those that it leaves out."""
    values: dict[str, Any] = {}
    places, reordered = {}, None
    for number, line in read_lines(path):
        text = line.partition("#")[0].strip()
        if not text:
            continue
        place = f"{path}:{number}"
        if not text.startswith("--"):
            raise InputError(f"{place}: {text[:60]!r} is no Kaldi option. Write it as --name=value.")
        name, _, given = text[2:].partition("=")
        name, value = name.strip().lower().replace("_", "-"), _value(given.strip())
        if name in SETTINGS:
            values[SETTINGS[name]], places[SETTINGS[name]] = value, f"{place}: {text[:60]!r}"
        elif name == "channel":
            values["channel"], places["channel"] = 0 if value == -1 else value, f"{place}: {text[:60]!r}"
        elif name == "htk-compat":
            reordered = f"{place}: {_cannot(text)}" if value else None
        elif name not in IGNORED and DEFAULT_ONLY.get(name) != value:
            raise InputError(f"{place}: {_cannot(text)}")
    kind = _kind(path, values, "mfcc" if settings.kind == "mfcc" else "fbank")
    # --htk-compat moves the energy or C0 to the last column. A filterbank without energy has neither.
    if reordered and (kind == "mfcc" or values.get("use_energy")):
        raise InputError(reordered)
    defaults = {"kind": kind, "bins": 23} | ({"cepstra": 13, "use_energy": True} if kind == "mfcc" else {})
    try:
        return FeaturesConfig.model_validate(settings.model_dump(include=LATER_SETTINGS) | defaults | values)
    except ValidationError as error:
        first = error.errors()[0]
        where = places.get(str(first["loc"][0]), path) if first["loc"] else path
        raise InputError(f"{where}: {first['msg'].removeprefix('Value error, ')}. Correct it.") from None
