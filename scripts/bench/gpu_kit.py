"""Run mpitrain's compiled training step under JAX, check it against TensorFlow, and time it beside PyTorch.

For a machine without TensorFlow: it needs JAX, PyTorch, and the folder that `make gpu-kit` wrote, in which
this file is `run.py`. Both sides upload one batch from memory in each step and wait for the loss. So the
table leaves out loading, and the time that TensorFlow takes to start a program.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.linalg import norm

WARM_UP = 3
TOLERANCES = {"losses": 2e-3, "network": 2e-2, "heads": 2e-2}
"""Of the relative error. The weights' is that of their change, where rounding flips a few ReLUs."""


def peer_options(name: str, precision: str, on_gpu: bool, batch: int, frames: int) -> list[str]:
    """On a card without bfloat16, PyTorch's users train in float16."""
    precision = "float16" if on_gpu and precision == "float32" else precision
    options = {"model": name, "precision": precision, "device": "cuda" if on_gpu else "cpu", "ranks": 1}
    return [f"--{key}={value}" for key, value in (options | {"batch": batch, "frames": frames}).items()]


def speed(batch: int, seconds: float, ours: float = math.nan) -> str:
    if math.isnan(seconds):
        return "failed"
    return f"{batch / seconds:,.0f}" + ("" if math.isnan(ours) else f" ({seconds / ours:.2f}×)")


class Step:
    """The programs of one folder, and the named arrays that they read and write."""

    def __init__(self, folder: Path) -> None:
        import jax.extend

        jax.config.update("jax_enable_x64", True)
        backend = jax.extend.backend.get_backend()
        self._upload, self.facts = jax.device_put, json.loads((folder / "step.json").read_text())
        self._programs = [
            backend.compile_and_load((folder / call["file"]).read_text(), backend.devices()[:1])
            for call in self.facts["calls"]
        ]
        self.start = dict(np.load(folder / "start.npz"))
        self.state = {name: self._upload(array) for name, array in self.start.items()}

    def __call__(self) -> np.ndarray:
        """Returns the losses, followed by the gradient's norm."""
        values = self.state | {name: self._upload(self.start[name]) for name in self.facts["batch"]}
        for program, call in zip(self._programs, self.facts["calls"], strict=True):
            results = program.execute([values[name] for name in call["inputs"]])
            values.update(zip(call["outputs"], results, strict=True))
        self.state = {name: values[name] for name in self.state}
        for array in self.state.values():
            array.block_until_ready()
        return np.asarray(values[self.facts["outcome"]])


def check(folder: Path) -> dict[str, float]:
    """The relative errors of one step against TensorFlow's, which stored a sample of the weights' changes."""
    step, expected = Step(folder), np.load(folder / "expected.npz")
    errors = {"losses": np.abs(step() / expected["outcome"] - 1).max()}
    for name in "network", "heads":
        change, by_row = np.ravel(step.state[name] - step.start[name]), step.start[f"{name}.trained"]
        sample, right = slice(None, None, int(expected["stride"])), expected[name]
        trained = np.repeat(by_row > 0, len(change) // len(by_row))[sample]
        # Apart, because the running statistics move much further, and would hide a wrong gradient.
        kinds = [kind for kind in (trained, ~trained) if kind.any()]
        errors[name] = np.max([norm((change[sample] - right)[kind]) / norm(right[kind]) for kind in kinds])
    return errors


def time_ours(folder: Path, steps: int) -> float:
    step, seconds = Step(folder), []
    for _ in range(WARM_UP + steps):
        start = time.perf_counter()
        if not np.isfinite(step()).all():
            print(f"{folder}: the loss or the gradient is not finite.", file=sys.stderr)
            return math.nan
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[WARM_UP:])


def time_peer(*command: Any) -> float:
    done = subprocess.run([str(word) for word in command], stdout=subprocess.PIPE, text=True)
    return math.nan if done.returncode else json.loads(done.stdout)["step_seconds"]


def main() -> None:
    kit = Path(__file__).parent
    sizes = json.loads((kit / "kit.json").read_text())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=sizes["networks"], default=sizes["networks"])
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--peer-python", default=sys.executable, help="if PyTorch has another environment")
    parser.add_argument("--peers", nargs="*", choices=["eager", "compile"], default=["eager", "compile"])
    args = parser.parse_args()
    # JAX would reserve most of the card, and leave PyTorch too little.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    device, batch, precision = jax.devices()[0], sizes["batch"], sizes["precision"]
    peers = {}
    for name in args.networks:  # First, because JAX keeps the memory that it has used.
        options = peer_options(name, precision, device.platform == "gpu", batch, sizes["frames"])
        command = args.peer_python, kit / "peer/step_time.py", *options, f"--steps={args.steps}"
        peers[name] = [time_peer(*command, *["--compile"] * (peer == "compile")) for peer in args.peers]
    print(f"Segments per second on {device.device_kind}: {batch} × {sizes['frames']} frames, {precision}.")
    print("In brackets, our speed over PyTorch's. The errors are against TensorFlow, in float32.\n")
    titles = ["Network", "Error of the losses", "Error of the update", "mpitrain's programs"]
    print("|", " | ".join(titles + [f"PyTorch, {peer}" for peer in args.peers]), "|")
    print("|---" * (len(titles) + len(args.peers)) + "|")
    failed = False
    for name in args.networks:
        errors, ours = check(kit / name / "checked"), time_ours(kit / name / "timed", args.steps)
        wrong = not all(errors[key] <= limit for key, limit in TOLERANCES.items())
        cells = [f"{errors['losses']:.0e}", f"{max(errors['network'], errors['heads']):.0e}"]
        cells += ["wrong results" if wrong else speed(batch, ours)]
        cells += [speed(batch, seconds, math.nan if wrong else ours) for seconds in peers[name]]
        print("|", " | ".join([name, *cells]), "|", flush=True)
        failed |= wrong or math.isnan(ours + sum(peers[name]))
    sys.exit(failed)


if __name__ == "__main__":
    main()
