"""What loading and augmentation cost in the standard step of the real `mpitrain train`, on two ranks.

DATA is a data directory with audio; without it, synthetic voices stand in. Needs the `test` extra.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import kaldi_native_io as native
from child import mpitrain, mpitrain_command

from mpitrain.audio.synth import write_corpus

SPEEDS = ["augment.speeds=[0.9,1.1]"]


def chances(**parts: float) -> list[str]:
    return [f"augment.{name}.probability={probability}" for name, probability in parts.items()]


CASES = {
    "stream": ("plain", ["data.residency=stream"]),
    "compressed": ("compressed", ["data.residency=stream"]),
    "host": ("plain", ["data.residency=host"]),
    "device": ("plain", ["data.residency=device"]),
    "recipe": ("plain", SPEEDS + chances(reverb=0.3, noise=0.2, babble=0.1, specaugment=1)),
    "everything": ("plain", SPEEDS + chances(reverb=1, noise=1, babble=1, specaugment=1)),
}
"""The archives and the settings of each. The first that is run is the yardstick."""


def prepare(data: Path | None, work: Path) -> None:
    if data is None:
        write_corpus(work / "voices", speakers=48, utterances=8, test_speakers=2, seconds=(3.0, 6.0))
    mpitrain("features", data or work / "voices/train", work / "plain", ranks=2)
    folder = work / "compressed"
    shutil.copytree(work / "plain", folder, ignore=shutil.ignore_patterns("feats.*"))
    with (
        native.SequentialFloatMatrixReader(f"scp:{work}/plain/feats.scp") as reader,
        native.CompressedMatrixWriter(f"ark,scp:{folder}/feats.ark,{folder}/feats.scp") as writer,
    ):
        for key, matrix in reader:
            writer.write(key, matrix, native.CompressionMethod.kSpeechFeature)


def train(run: Path, steps: int, *arguments: object) -> None:
    """Stopped after so many steps, since writing the model would take as long as they do."""
    command, metrics = mpitrain_command("train", *arguments, ranks=2), run / "metrics.jsonl"
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stderr=log) as job:
        while job.poll() is None:
            if metrics.exists() and metrics.read_text().count("\n") >= steps - 1:
                (run / "STOP").touch()
                break
            time.sleep(0.1)
        if job.wait() != 75:
            log.seek(0)
            sys.exit(log.read())


def measure(case: str, work: Path, steps: int, overrides: list[str]) -> tuple[float, float]:
    """Mean seconds for a step, once the batches that were loaded during start-up are used, and its wait."""
    archives, settings = CASES[case]
    with tempfile.TemporaryDirectory(dir=work) as name:
        config, run = Path(name) / "config.yaml", Path(name) / "run"
        values = {"run_dir": run, "data.train": work / archives, "data.cache_dir": work / "cache"}
        config.write_text(
            json.dumps(values | {"train.steps": 10 * steps, "parallel.threads": 1}, default=str)
        )
        train(run, steps, config, *settings, *overrides)
        lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        seconds = [line["seconds"] for line in lines if line["event"] == "step"]
        stages = json.loads(mpitrain("timing", run, "--json"))["stages"]
    step, wait = statistics.mean(seconds[4:]), stages["batch"]["wall"]
    print(f"{case}: {step * 1e3:.0f} ms a step, {wait * 1e3:.2f} ms waiting", file=sys.stderr)
    return step, wait


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, metavar="DATA")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--steps", type=int, default=13)
    parser.add_argument("--rounds", type=int, default=3, help="times that the cases alternate")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="further config keys")
    parser.add_argument("--work", type=Path, help="keep the features and the cache here, for the next call")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        work = (args.work or Path(scratch)).absolute()
        if not (work / "compressed").exists():
            prepare(args.data, work)
        rounds = [
            [measure(case, work, args.steps, args.set) for case in args.cases] for _ in range(args.rounds)
        ]
    print(f"| Case | Step, ms | `batch`, ms | Share of the step | Speed against {args.cases[0]} |")
    print("|---" * 5 + "|")
    yardstick = statistics.median(found[0][0] for found in rounds)
    for case, *found in zip(args.cases, *rounds, strict=True):
        step, wait = map(statistics.median, zip(*found, strict=True))
        print(
            f"| {case} | {step * 1e3:.0f} | {wait * 1e3:.2f} | {wait / step:.2%} | {yardstick / step:.0%} |"
        )


if __name__ == "__main__":
    main()
