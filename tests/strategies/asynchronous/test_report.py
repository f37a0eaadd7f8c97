import json

from pytest import approx

from mpitrain.report.runs import read_runs
from mpitrain.report.sections.asynchronous import AXES, loss_by, section
from mpitrain.timing.bottleneck import find_bottleneck
from mpitrain.timing.record import Timing
from tests.report.fake_run import snapshot


def make_run(folder, more):
    """Four steps of 3 real seconds, with dev checks after the second and the fourth."""
    folder.mkdir()
    lines = [{"event": "step", "step": s, "loss": 1, "seconds": 3} | more(s) for s in range(1, 5)]
    lines += [{"event": "check", "step": s, "loss": 1 / s} for s in (2, 4)]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return read_runs([folder])[0]


def places(run):
    return {axis: series.steps.tolist() for axis in AXES if (series := loss_by(run, axis, "check"))}


def test_checks_are_placed_by_updates_time_and_bytes(tmp_path):
    plain = make_run(tmp_path / "plain", lambda _: {})
    simulated = make_run(tmp_path / "<b>", lambda s: {"simulated_seconds": s, "bytes_moved": 100 * s})
    assert places(plain) == {"updates": [2, 4], "real seconds": [6, 12]}
    assert places(simulated) == {"updates": [2, 4], "simulated seconds": [3, 10], "bytes moved": [200, 400]}
    assert section([plain]) is None
    page = section([plain, simulated])
    assert page.count("<svg") == 4
    assert "<b>" not in page


def bottleneck(server, waiting):
    work = [{"embed": s, "backward": s, "push": (0.0, waiting)} for s in (0.1, 0.5)]
    ranks = [snapshot(server, role="server"), *(snapshot(stages, role="worker") for stages in work)]
    return find_bottleneck(Timing.of(ranks, ["a", "b", "c"], {}))


def test_a_slow_worker_is_no_bottleneck_but_a_slow_server_is():
    assert bottleneck({"receive": (0.001, 0.16), "update": 0.001}, 0.001)[0].name == "network"
    cost, share = bottleneck({"receive": 0.3, "send": 0.3, "update": 0.01}, 1.0)
    assert (cost.name, share) == ("server", approx(0.5))
    assert "server.fetch_every" in cost.advice
