import json

import pytest
from pytest import approx

from mpitrain.config.keys import all_keys
from mpitrain.errors import InputError
from mpitrain.job.timers import Timers
from mpitrain.timing.bottleneck import find_bottleneck
from mpitrain.timing.file import load_timing, save_timing
from mpitrain.timing.record import Timing
from mpitrain.timing.tables import as_json, as_text
from mpitrain.timing.trace import chrome_trace
from tests.launch import mpitrain, python
from tests.report.fake_run import FACTS, snapshot, two_ranks

HOSTS = ["alpha", "beta"]


def test_means_leave_out_the_warm_up_and_spread_checkpoints_over_all_steps():
    found = as_json(Timing.of(two_ranks(steps=8, warm_up=2, between={"checkpoint": 0.5}), HOSTS, FACTS))
    stages = found["stages"]
    assert stages["step"] == approx({"wall": 0.4, "cpu": 0.38, "waiting": 0.02})
    assert stages["checkpoint"]["wall"] == approx(0.05)
    assert sum(s["wall"] for name, s in stages.items() if name not in ("step", "checkpoint")) == approx(0.4)
    assert found["ranks"][1]["stages"]["scatter"] == approx({"wall": 0.021, "cpu": 0.001, "waiting": 0.02})
    assert (found["steps"], found["warm_up_steps"], found["slowest_rank"]) == (8, 2, 1)


def test_the_text_shows_each_rank_and_tells_work_from_waiting():
    text = as_text(Timing.of(two_ranks(), HOSTS, FACTS))
    rows = [line.split() for line in text.splitlines()]
    assert ["gather", "5%", "21.0", "1.0", "20.0", "1.0", "1.0", "0.0"] in [row[:8] for row in rows]
    assert ["loss", "5%", "20.0", "20.0", "0.0", "-", "-", "-", "20.0", "0"] in rows
    assert "1 beta 2.0 1.0 120.0 1.0 - 1.0 230.0 10.0 - 5.0 30.0" in [" ".join(row[:-1]) for row in rows]
    assert "Slowest rank: 1 on beta, with 352.0 ms" in text and "against 332.0 ms" in text


def test_a_run_of_only_warm_up_steps_reports_those_and_says_so():
    timing = Timing.of(two_ranks(steps=0), HOSTS, FACTS)
    assert as_json(timing)["stages"]["step"]["wall"] == approx(4.0)
    assert as_json(timing)["bottleneck"] is None
    assert "all warm-up" in as_text(timing)


def test_many_ranks_give_a_short_report_that_keeps_the_slowest():
    snapshots = [snapshot({"embed": 0.1, "backward": 0.2}, steps=1)] * 200
    snapshots[137] = snapshot({"embed": 0.3, "backward": 0.2}, steps=1)
    text = as_text(Timing.of(snapshots, [f"node{n // 8}" for n in range(200)], FACTS))
    assert len(text.splitlines()) < 40
    assert ["137", "node17", "300.0"] in [line.split()[:3] for line in text.splitlines()]


def test_ranks_of_another_role_get_a_table_of_their_own_and_are_not_the_slowest():
    scorer = snapshot({"embed": 5.0, "send": 0.1}, role="scorer")
    timing = Timing.of([*two_ranks(), scorer], [*HOSTS, "gamma"], FACTS)
    assert "2 trainers:" in as_text(timing) and "1 scorer:" in as_text(timing)
    assert as_json(timing)["slowest_rank"] == 1
    assert as_json(timing)["stages"]["send"]["wall"] == approx(0.1)


NETWORK = {"embed": 0.2, "backward": 0.4}
CROWDED = {"backward": (0.6, 0, 0.4), "norm_sync": (0.0, 0.3)}


@pytest.mark.parametrize(
    ("first", "second", "between", "name", "setting", "share"),
    [
        ({"loss": 0.05}, {}, {}, "network", "train.precision", 0.6 / 0.65),
        ({"sync": (0.0, 0.4)}, {"batch": 0.4}, {}, "data", "data.residency", 0.4),
        ({"loss": 0.3, "update": 0.1}, {"scatter": (0.0, 0.4)}, {}, "root", "parallel.strategy", 0.4),
        ({"reduce": 0.4}, {"reduce": 0.4}, {}, "transfer", "batch.size", 0.4),
        ({"norm_sync": (0.0, 0.4)}, {"norm_sync": (0.0, 0.4)}, {}, "norm_sync", "batch.group", 0.4),
        ({"norm_sync": (0.0, 0.4)}, {"embed": 0.6, "norm_sync": 0}, {}, "imbalance", "parallel.threads", 0.2),
        ({"backward": (0.8, 0, 0.4)}, {"backward": (0.8, 0, 0.4)}, {}, "cores", "parallel.threads", 0.4),
        (CROWDED, CROWDED, {}, "cores", "parallel.threads", 0.4 / 1.1),
        ({}, {}, {"score": 4.4}, "scoring", "sampling.interval", 0.4),
        ({}, {}, {"check": 4.4}, "check", "train.check_every", 0.4),
        ({}, {}, {"checkpoint": 4.4}, "checkpoint", "train.checkpoint_every", 0.4),
    ],
)
def test_the_bottleneck_is_named_with_a_real_setting(first, second, between, name, setting, share):
    snapshots = [snapshot(NETWORK | stages, between=between) for stages in (first, second)]
    cost, found_share = find_bottleneck(Timing.of(snapshots, HOSTS, FACTS))
    assert (cost.name, found_share) == (name, approx(share))
    assert setting in cost.advice and setting in all_keys()


def test_uneven_slices_are_blamed_on_the_batch_size():
    snapshots = [snapshot({"backward": (0.2, 0.2)}), snapshot({"backward": 0.4})]
    cost, _ = find_bottleneck(Timing.of(snapshots, HOSTS, FACTS | {"batch_size": 96, "group": 32}))
    assert "multiple of 64" in cost.advice and "rank 1 on beta" in cost.what


def test_resumed_jobs_add_up_and_saving_again_counts_nothing_twice(tmp_path):
    for job, seconds in enumerate([0.1, 0.2, 0.6]):
        for steps in 5, 10:
            save_timing(tmp_path, [snapshot({"embed": seconds}, steps, epoch=job)], ["alpha"], FACTS)
    found = as_json(load_timing(tmp_path))
    assert (found["steps"], found["warm_up_steps"]) == (30, 3)
    assert found["stages"]["embed"]["wall"] == approx(0.3)


def test_a_job_on_other_ranks_replaces_the_timing_only_after_its_warm_up(tmp_path):
    save_timing(tmp_path, two_ranks(), HOSTS, FACTS)
    before = (tmp_path / "timing.json").read_bytes()
    save_timing(tmp_path, [Timers().snapshot()], ["alpha"], FACTS)
    assert (tmp_path / "timing.json").read_bytes() == before
    save_timing(tmp_path, [snapshot({"embed": 1.0}, steps=0, epoch=5)], ["alpha"], FACTS)
    assert len(load_timing(tmp_path).ranks) == 2
    save_timing(tmp_path, [snapshot({"embed": 1.0}, steps=3, epoch=5)], ["alpha"], FACTS)
    assert [rank.steps for rank in load_timing(tmp_path).ranks] == [3]


@pytest.mark.parametrize("content", ["", '{"format": 1, "latest"', "[]", '{"format": 1}', "\0\0\0\0"])
def test_a_damaged_file_is_named_and_does_not_stop_training(tmp_path, content):
    (tmp_path / "timing.json").write_text(content)
    with pytest.raises(InputError, match="timing.json: the file is damaged"):
        load_timing(tmp_path)
    save_timing(tmp_path, two_ranks(), HOSTS, FACTS)
    assert load_timing(tmp_path).ranks[0].steps == 10


def test_a_later_format_and_a_folder_without_timing_are_explained(tmp_path):
    with pytest.raises(InputError, match="no timing.json here"):
        load_timing(tmp_path)
    (tmp_path / "timing.json").write_text('{"format": 2}')
    with pytest.raises(InputError, match="format 2.*Upgrade"):
        load_timing(tmp_path)


def test_the_trace_has_a_row_a_rank_with_the_last_steps_nested():
    events = chrome_trace(Timing.of(two_ranks(steps=30), HOSTS, FACTS))["traceEvents"]
    rows = {e["args"]["name"]: (e["pid"], e["tid"]) for e in events if e["name"] == "thread_name"}
    assert list(rows) == ["rank 0 trainer", "rank 1 trainer"] and len(set(rows.values())) == 2
    slices = [e for e in events if e["ph"] == "X" and (e["pid"], e["tid"]) == rows["rank 1 trainer"]]
    steps = {e["args"]["step"]: e for e in slices if e["name"] == "step"}
    assert list(steps) == list(range(22, 32))
    assert [e["dur"] for e in slices if e["name"] == "embed"] == approx([120_000] * 10, abs=2)
    for event in slices:
        step = steps[event["args"]["step"]]
        assert step["ts"] <= event["ts"] and event["ts"] + event["dur"] <= step["ts"] + step["dur"]


RANKS_SCRIPT = """
import sys, time
from mpitrain.job.comm import world
from mpitrain.timing.file import save_timing
from mpitrain.job.timers import Timers
comm, timers = world(), Timers()
for step in range(1, 4):
    timers.begin_step(step, warm_up=step == 1)
    with timers("step"):
        with timers("backward"):
            time.sleep(0.2 * comm.rank)
        with timers("reduce"):
            comm.barrier()
snapshots = comm.collect(timers.snapshot())
if comm.rank == 0:
    save_timing(sys.argv[1], snapshots, comm.hosts, {})
"""


def test_the_command_finds_the_slow_one_of_two_real_ranks(tmp_path):
    python("-c", RANKS_SCRIPT, tmp_path, ranks=2)
    trace = tmp_path / "trace.json"
    result = mpitrain("timing", tmp_path, "--json", "--trace", trace, env={"PYTHONPROFILEIMPORTTIME": "1"})
    found = json.loads(result.stdout)
    assert found["slowest_rank"] == 1
    assert found["stages"]["reduce"]["waiting"] > found["stages"]["step"]["wall"] / 2
    assert sum(event["name"] == "step" for event in json.loads(trace.read_text())["traceEvents"]) == 6
    assert "tensorflow" not in result.stderr and "mpi4py" not in result.stderr
