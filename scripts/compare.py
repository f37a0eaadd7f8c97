"""Train variants of a config over several seeds, and print each one's EER by cosine and by DPLDA.

    scripts/compare.py configs/small-corpus.yaml data/test work --variant "no margin" loss.multiclass.margin=0

Runs are kept in WORK, so the same command goes on where it stopped.
"""

import argparse
import json
import re
import statistics
from pathlib import Path

from child import mpitrain

METHODS = "cosine", "dplda"


def error_rates(args: argparse.Namespace, run: Path, settings: list[str]) -> dict[str, float]:
    result = run / "eer.json"
    request = [args.config.read_text(), str(args.test), *settings]
    if result.exists() and (stored := json.loads(result.read_text()))["request"] == request:
        return dict(stored["eer"])
    mpitrain("train", args.config, f"run_dir={run}", *settings, ranks=args.ranks)
    mpitrain("extract", run, args.test, run / "test", ranks=args.ranks)
    has_head = json.loads((run / "model/model.json").read_text())["loss"]["dplda"]["weight"]
    rates, trials = {}, args.test / "trials"
    for method in METHODS if has_head else METHODS[:1]:
        scores = run / f"{method}.scores"
        mpitrain("score", run / "test/xvector.scp", trials, scores, "--model", run, "--method", method)
        rates[method] = json.loads(mpitrain("metrics", scores, trials, "--json"))["eer"]
    result.write_text(json.dumps({"request": request, "eer": rates}))
    return rates


def cell(rates: list[float]) -> str:
    each = ", ".join(f"{100 * rate:.1f}" for rate in rates)
    return f"{100 * statistics.mean(rates):.2f} ({each})" if rates else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("config", type=Path, metavar="CONFIG")
    parser.add_argument("test", type=Path, metavar="DATA", help="a data directory with trials")
    parser.add_argument("work", type=Path, metavar="WORK")
    parser.add_argument("--variant", nargs="+", action="append", metavar=("NAME", "KEY=VALUE"))
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for every variant")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--ranks", type=int, default=1)
    args = parser.parse_args()
    print("| EER in percent: mean (each seed) | Cosine | DPLDA |\n|---|---|---|")
    for name, *settings in args.variant or [[args.config.stem]]:
        folder = re.sub(r"[^\w.]+", "-", name)
        found = [
            error_rates(args, args.work / f"{folder}-{seed}", [*args.set, *settings, f"seed={seed}"])
            for seed in args.seeds
        ]
        cells = [cell([rates[method] for rates in found if method in rates]) for method in METHODS]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
