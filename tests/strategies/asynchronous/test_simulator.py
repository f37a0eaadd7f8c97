import json
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from pytest import approx

from mpitrain.errors import InputError
from mpitrain.strategies.asynchronous.dispatcher import duration
from mpitrain.strategies.asynchronous.replay import read_steps
from mpitrain.strategies.asynchronous.simulated import memory_needed
from tests.strategies.asynchronous.toy import Toy, config


def order(steps, settings):
    toy = Toy(settings, lambda *_: [1])
    return [update.arrivals for update in toy.run(steps)], toy.dispatcher.now


def shares(arrivals):
    counts = Counter(worker for step in arrivals for worker in step)
    return [counts[worker] / counts.total() for worker in sorted(counts)]


def test_priorities_are_the_odds_of_being_next():
    arrivals, _ = order(
        3000, config(simulate={"workers": 3, "dispatcher": "priorities", "priorities": [6, 3]})
    )
    assert shares(arrivals) == approx([0.6, 0.3, 0.1], abs=0.03)
    after_the_rarest = [b for a, b in zip(arrivals, arrivals[1:], strict=False) if a == [2]]
    assert shares(after_the_rarest) == approx([0.6, 0.3, 0.1], abs=0.09)


def test_a_straggler_holds_up_only_synchronous_updates():
    cluster = {"workers": 3, "seconds": 2, "jitter": 0, "stragglers": 1}
    arrivals, seconds = order(110, config(simulate=cluster))
    assert (shares(arrivals), seconds) == (approx([5 / 11, 5 / 11, 1 / 11]), 100)
    arrivals, seconds = order(10, config(simulate=cluster, softsync=1))
    assert (arrivals, seconds) == ([[0, 1, 2]] * 10, 100)


def test_a_worker_that_waits_is_left_out():
    cluster = {"workers": 6, "dispatcher": "priorities", "priorities": [1000]}
    assert all(len(set(step)) == 3 for step in order(100, config(simulate=cluster, softsync=2))[0])


def test_a_busy_server_sets_the_pace():
    # A vector of 32 bits takes 0.1 s each way. All 50 workers fetch at first, and the last does not again.
    cluster = {"workers": 50, "server_seconds": 0.3, "link_gbit": 32e-8}
    assert order(200, config(simulate=cluster))[1] == approx(200 * 0.5 + 49 * 0.1)


def test_spread_is_between_workers_and_jitter_within():
    cluster = config(simulate={"workers": 300, "spread": 0.5, "jitter": 0.1, "seconds": 3}).simulate
    logs = np.log([[duration(cluster, 0, worker, turn) for turn in range(1, 9)] for worker in range(300)])
    assert logs.mean() == approx(np.log(3), abs=0.1)
    assert logs.mean(1).std() == approx(0.5, rel=0.15)
    assert logs.var(1, ddof=1).mean() == approx(0.01, rel=0.15)


def test_the_seed_decides_the_order():
    assert order(50, config(seed=1)) == order(50, config(seed=1))
    assert order(50, config(seed=1))[0] != order(50, config(seed=2))[0]


@pytest.mark.parametrize(
    ("workers", "steps", "server"),
    [
        (2000, 10, {}),
        (12, 200, {}),
        (12, 100, {"softsync": 1}),
        (12, 200, {"push_every": 3, "fetch_every": 3}),
    ],
)
def test_versions_are_shared_and_the_estimate_of_memory_is_a_close_bound(workers, steps, server):
    settings, size = config("fasgd", simulate={"workers": workers}, **server), 2**17
    start = np.zeros(size, np.float32)
    tracemalloc.start()
    toy = Toy(settings, lambda *_: start, start=start)
    for _ in range(steps):
        toy.run(1)
        toy.seen.clear()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0.7 < peak / memory_needed(settings.server, workers, steps, 4 * size, copies=1) <= 1


def write_record(folder, *steps, end=""):
    lines = [{"event": "step", "arrivals": [0], "loss": None, "seconds": 1, "workers": 2} | s for s in steps]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\r\n" for line in lines) + end)


def test_the_record_of_a_killed_run_is_read_up_to_its_last_whole_line(tmp_path):
    write_record(
        tmp_path, {"step": 1}, {"event": "check"}, {"step": 2, "arrivals": [1, 0]}, end='\n{"event": "st'
    )
    assert [step.arrivals for step in read_steps(tmp_path)] == [[0], [1, 0]]


@pytest.mark.parametrize("second", [{"step": 3}, {"step": 2, "arrivals": []}, {"step": 2, "arrivals": "x"}])
def test_a_damaged_record_is_refused_with_its_line(tmp_path, second):
    write_record(tmp_path, {"step": 1}, second)
    with pytest.raises(InputError, match="metrics.jsonl:2: this is not the record of step 2"):
        read_steps(tmp_path)


def test_an_order_in_which_a_waiting_worker_arrives_is_refused():
    with pytest.raises(InputError, match="does not fit this config"):
        Toy(config(softsync=1), lambda *_: [1], order=[1, 1]).run(1)
