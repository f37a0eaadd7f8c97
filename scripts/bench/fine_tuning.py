"""Where a fine-tuning's time goes on two ranks, and what three steps cost against an earlier commit.

CHECKPOINT is a file that `mpitrain import` takes, and DATA a data directory with audio and speakers.
"""

import argparse
import statistics
import tempfile
from dataclasses import dataclass
from pathlib import Path

from mpitrain.timing.file import load_timing
from scripts.launch import ROOT, Finished, mpitrain, run, step_seconds
from scripts.table import Table

PHASES = "start-up", "data", "teacher", "compiling", "steps", "checks", "result"


@dataclass
class Version:
    """The code of a commit, with its own recipes and its own import of the model."""

    source: Path
    model: Path
    data: Path

    def train(self, recipe: str, run_dir: Path, *settings: str) -> Finished:
        """Runs in one folder share a cache."""
        return mpitrain(
            "train",
            self.source / "configs" / recipe,
            f"run_dir={run_dir}",
            f"train.init={self.model}",
            f"data.train={self.data}",
            f"data.cache_dir={run_dir.with_name('cache')}",
            *settings,
            ranks=2,
            cwd=self.source,
        )

    def three_steps(self) -> float:
        """CPU seconds, from an empty cache."""
        with tempfile.TemporaryDirectory() as scratch:
            return self.train("fine-tune.yaml", Path(scratch, "run"), "train.steps=3").cpu_seconds


def imported(source: Path, model: Path, args: argparse.Namespace) -> Version:
    mpitrain("import", args.checkpoint.resolve(), model, cwd=source)
    return Version(source, model, args.data.resolve())


def checked_out(commit: str, scratch: Path) -> Path:
    archive = scratch / "source.tar"
    run("git", "archive", "--prefix=source/", f"--output={archive}", commit, cwd=ROOT)
    run("tar", "-xf", archive, cwd=scratch)
    return scratch / "source"


def against(ours: Version, theirs: Version, commit: str, rounds: int) -> None:
    table = Table("Three steps, CPU seconds", "Now", commit, "Ratio")
    ratios = []
    for number in range(1, rounds + 1):
        now = ours.three_steps()
        before = theirs.three_steps()
        ratios.append(now / before)
        table.add(f"Round {number}", f"{now:.0f}", f"{before:.0f}", f"{ratios[-1]:.2f}")
    table.add("Median", "", "", f"{statistics.median(ratios):.2f}")


def phases(ours: Version, recipes: list[str]) -> None:
    table = Table("Seconds", "In all", *(f"`{phase}`" for phase in PHASES), "Share of `steps`")

    def add(name: str, recipe: str, run_dir: Path, *settings: str) -> None:
        ours.train(recipe, run_dir, *settings)
        seconds = load_timing(run_dir).phases
        total = sum(seconds.values())
        each = [f"{seconds[phase]:.0f}" for phase in PHASES]
        table.add(f"`{recipe}`, {name}", f"{total:.0f}", *each, f"{seconds['steps'] / total:.0%}")

    for recipe in recipes:
        with tempfile.TemporaryDirectory() as scratch:
            add("empty cache", recipe, Path(scratch, "first"))
            add("the next run", recipe, Path(scratch, "next"))
            steps = len(step_seconds(Path(scratch, "next"))) + 3
            add("resumed for three steps", recipe, Path(scratch, "next"), f"train.steps={steps}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, metavar="CHECKPOINT")
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--recipes", nargs="*", default=["fine-tune.yaml", "telephone.yaml"])
    parser.add_argument("--against", metavar="COMMIT")
    parser.add_argument("--rounds", type=int, default=1, help="of --against")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        ours = imported(ROOT, Path(scratch, "ours"), args)
        if args.against:
            theirs = imported(checked_out(args.against, Path(scratch)), Path(scratch, "theirs"), args)
            against(ours, theirs, args.against, args.rounds)
        if args.recipes:
            phases(ours, args.recipes)


if __name__ == "__main__":
    main()
