"""The choice of a rank's GPU, against a stand-in for NVML."""

import os
from types import SimpleNamespace

import pynvml
import pytest

from mpitrain.device import gpu

FREE = {"GPU-aa11": 80, "GPU-aa22": 40, "GPU-bb33": 20}


@pytest.fixture
def machine(monkeypatch):
    def machine(listed, uuids=tuple(FREE)):
        monkeypatch.setattr(os, "environ", {} if listed is None else {gpu.VISIBLE: listed})
        monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: len(uuids))
        monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", uuids.__getitem__)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", str)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetUUID", str)
        monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", lambda card: SimpleNamespace(free=FREE[card]))

    return machine


@pytest.mark.parametrize(
    ("listed", "by_local_rank"),
    [
        (None, ["GPU-aa11", "GPU-aa22", "GPU-bb33", "GPU-aa11"]),
        ("2, 0", ["2", "0", "2"]),
        ("GPU-bb,GPU-aa22", ["GPU-bb", "GPU-aa22", "GPU-bb"]),
        ("MIG-x,MIG-y", ["MIG-x", "MIG-y"]),
        ("0,2,-1,1", ["0", "2", "0"]),
        ("1,7,0", ["1", "1"]),
        ("1,GPU-aa", ["1", "1"]),
        ("", ["", ""]),
        ("-1", ["-1", "-1"]),
    ],
)
def test_each_rank_is_shown_one_of_the_listed_cards(machine, listed, by_local_rank):
    for local_rank, expected in enumerate(by_local_rank):
        machine(listed)
        before = gpu.own_uuid(local_rank)
        gpu.show_only_own_card(local_rank)
        assert os.environ[gpu.VISIBLE] == expected and gpu.own_uuid(local_rank) == before


@pytest.mark.parametrize(("others", "share"), [(["GPU-aa11"], 40), (["GPU-aa22", "GPU-aa11"], 20)])
def test_with_one_gpu_per_task_memory_is_divided_only_among_the_ranks_on_the_same_card(
    machine, others, share
):
    machine("0", ["GPU-aa22"])
    gpu.show_only_own_card(1)
    assert os.environ[gpu.VISIBLE] == "0"
    assert gpu.free_memory(SimpleNamespace(local_rank=1, collect=lambda own: [*others, own])) == share


def test_cuda_is_made_to_number_the_cards_as_nvml_does(machine):
    machine("1")
    gpu.show_only_own_card(0)
    assert os.environ["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID" and gpu.own_uuid(0) == "GPU-aa22"


def test_without_the_driver_nothing_changes(machine, monkeypatch):
    def missing():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    machine("0,1")
    monkeypatch.setattr(pynvml, "nvmlInit", missing)
    gpu.show_only_own_card(1)
    assert os.environ == {gpu.VISIBLE: "0,1"}
    assert gpu.free_memory(SimpleNamespace(local_rank=1, collect=lambda own: [own])) is None
