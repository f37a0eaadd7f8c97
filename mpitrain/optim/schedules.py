"""The learning rate and the margin, as functions of the step. Steps count from 1."""

import math

from mpitrain.config.schema import MulticlassConfig, OptimConfig

DEFAULT_RATES = {"sgd": 0.1, "adamw": 0.001}


def peak_rate(config: OptimConfig) -> float:
    return config.lr or DEFAULT_RATES[config.name]


def final_rate(config: OptimConfig) -> float:
    return config.final_lr or peak_rate(config) / 50


def learning_rate(config: OptimConfig, step: int, length: int) -> float:
    """A linear warm-up, then the schedule. Past `length`, exponential and cosine keep their final rate.

    plateau is constant here: its halvings depend on the dev checks, and are part of the run's state.
    """
    peak, final, warm_up = peak_rate(config), final_rate(config), round(config.warmup * length)
    if step <= warm_up:
        return peak * step / warm_up
    progress = min((step - warm_up) / max(length - warm_up, 1), 1.0)
    match config.schedule:
        case "exponential":
            return peak * (final / peak) ** progress
        case "cosine":
            return final + (peak - final) * (1 + math.cos(math.pi * progress)) / 2
        case "inverse_time":
            return peak / (1 + config.decay * step)
        case "halving":
            return peak * 0.5 ** ((step - 1) // config.halve_every)
        case "constant" | "plateau":
            return peak


def margin(config: MulticlassConfig, step: int, length: int) -> float:
    start, end = (share * length for share in config.margin_ramp)
    if step >= end:
        return config.margin
    return config.margin * (step - start) / (end - start) if step > start else 0.0
