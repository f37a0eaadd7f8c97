"""What a slow link between two hosts costs the standard step, and what project_scaling.py predicts for it.

The hosts are network namespaces, so this needs root and iproute2. For each strategy the link is slowed until
the transfers take a fifth of the baseline's step. Their cost is what the step takes beyond that on one host.
"""

import argparse
import json
import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from child import mpitrain, output_of, python_command
from sizes import write_speakers
from step import WARM_UP, head, row

from mpitrain.config.load import load_config
from mpitrain.timing.file import load_timing

SCRIPTS = Path(__file__).resolve().parent.parent
sys.path.append(str(SCRIPTS))
from project_scaling import Link, measured_step, project, with_config  # noqa: E402

LATENCY = 30e-6
PAYLOAD = 1448 / 1514
"""Of a TCP packet."""


def train(run: Path, config: Path, strategy: str, checkout: Path | None, bits: float | None = None) -> float:
    """The median step on two ranks: of one host, or of two with a link of so many bits per second."""
    words = "train", config, f"run_dir={run}", f"parallel.strategy={strategy}"
    if bits:
        hosts = "env", f"RATE={bits:.0f}bit", SCRIPTS / "two_hosts.sh"
        output_of(*hosts, *python_command("-m", "mpitrain", *words), cwd=checkout)
    else:
        mpitrain(*words, ranks=2, checkout=checkout)
    lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return statistics.median([line["seconds"] for line in lines if line["event"] == "step"][WARM_UP:])


def predict(run: Path, strategy: str, bits: float, overlaps: bool) -> float:
    """From a run on one host."""
    timing = load_timing(run)
    step = measured_step(timing, lambda rows, batch: 0.0)
    step = with_config(step, load_config(run / "config.yaml"), timing.facts["classes"])
    if not overlaps:
        step = replace(step, backward=0.0, code=0, needs_embeddings=True)
    return sum(project(step, strategy, 2, Link(LATENCY, PAYLOAD * bits / 8)).values())


def compare(folder: Path, config: Path, strategy: str, baseline: Path) -> None:
    bits, first_cost = 0.0, 0.0
    for name, checkout in ("Baseline", baseline), ("Now", None):
        run = folder / f"{strategy}-{name.lower()}"
        near = train(run, config, strategy, checkout)
        if checkout:
            # Under `root`, the gradient and the weights each cross whole; under `sharded`, both ways at once.
            floats = load_timing(run).facts["network_parameters"] * (2 if strategy == "root" else 1)
            bits = 32 * floats / PAYLOAD / (near / 4)
        far = train(run.with_suffix(".link"), config, strategy, checkout, bits)
        predicted, first_cost = predict(run, strategy, bits, not checkout), first_cost or far - near
        row(
            f"`{strategy}`, {bits / 1e9:.1f} Gbit/s",
            name,
            *(f"{1000 * seconds:.0f}" for seconds in (near, far)),
            f"{1000 * (far - near):.0f} ({(far - near) / far:.0%} of the step)",
            "" if checkout else f"{1 - (far - near) / first_cost:.0%}",
            f"{1000 * predicted:.0f} ({predicted / far - 1:+.0%})",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", type=Path, metavar="CHECKOUT", help="a version without the overlap")
    parser.add_argument("--strategies", nargs="+", choices=["sharded", "root"], default=["sharded", "root"])
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="a new folder in which the runs stay")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (args.keep or Path(scratch, "runs")).resolve()
        folder.mkdir(parents=True)
        write_speakers(folder / "data", 96, frames=300)
        config = folder / "config.yaml"
        sections = {
            "data": {"train": str(folder / "data"), "cache_dir": f"{scratch}/cache"},
            "train": {"steps": WARM_UP + args.steps, "check_frames": 20},
            "parallel": {"threads": 1},
        }
        config.write_text(json.dumps(sections))
        head("Link", "Version", "One host, ms", "Two hosts", "Cost", "Gone", "Predicted")
        for strategy in args.strategies:
            compare(folder, config, strategy, args.baseline.resolve())


if __name__ == "__main__":
    main()
