"""Under one mpirun, run each case of a JSON file on its first ranks, and save what the steps leave."""

import json
import sys
from contextlib import closing
from pathlib import Path

import numpy as np

from mpitrain.config.load import load_config
from mpitrain.device.runtime import start_tensorflow
from mpitrain.job.comm import world


def run(comm, folder, name, settings):
    from mpitrain.data.loader import Loader
    from mpitrain.job.timers import Timers
    from mpitrain.training.setup import set_up
    from mpitrain.training.synchronous import start_strategy

    config = load_config(folder / "config.yaml", settings)
    setup, arrays = set_up(config, comm, 1, None, {}, None)
    with closing(Loader(setup.corpus, setup.planner, config, comm)) as loader:
        strategy, rows = start_strategy(setup, comm, Timers(), loader, arrays)
        plans = map(setup.planner.plan, range(1, setup.steps + 1))
        outcomes = [strategy.step(loader.load(plan, rows), 0.05, 0.2) for plan in plans]
    results = {"outcomes": np.array(outcomes), **strategy.gather_state()}
    if setup.dev_check:
        results["dev"] = np.array(setup.dev_check.run(comm, strategy.weights()))
    if comm.rank == 0:
        np.savez(folder / f"{name}.npz", **results)


def main(folder):
    everyone = world()
    start_tensorflow(everyone, 1, built_in=True)
    for name, (ranks, settings) in json.loads((folder / "cases.json").read_text()).items():
        comm = everyone.split(everyone.rank < ranks)
        if everyone.rank < ranks:
            run(comm, folder, name, settings)
    everyone.barrier()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
