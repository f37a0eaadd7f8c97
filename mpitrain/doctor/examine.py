"""What each rank has, and what is wrong with it."""

import importlib
import os
import platform
import shutil
from collections import Counter
from importlib import metadata
from statistics import median
from typing import Any

from mpitrain import __version__
from mpitrain.device import gpu, processor, runtime
from mpitrain.doctor import mpi
from mpitrain.doctor.links import measure_links
from mpitrain.errors import Failure
from mpitrain.job import launcher
from mpitrain.job.comm import Comm

REQUIRED = ("tensorflow", "numpy", "scipy", "mpi4py", "pydantic", "safetensors", "soundfile", "soxr")
OPTIONAL = ("matplotlib", "scikit-learn", "tensorboard", "tf2onnx", "onnxruntime")


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _device(comm: Comm, threads: int) -> dict[str, Any]:
    """Set TensorFlow up as training does, and have it multiply two matrices."""
    runtime.start_tensorflow(comm, threads, built_in=True)
    import tensorflow as tf

    tf.matmul(tf.ones((64, 64)), tf.ones((64, 64))).numpy()
    device = "CPU"
    for visible in tf.config.get_visible_devices("GPU"):
        name = tf.config.experimental.get_device_details(visible).get("device_name", "unnamed")
        device = f"{gpu.own_uuid(comm.local_rank) or 'GPU ' + visible.name.rpartition(':')[2]} ({name})"
    return {"device": device, "bfloat16": runtime.has_fast_bfloat16()}


def _this_rank(comm: Comm) -> dict[str, Any]:
    mask = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    found: dict[str, Any] = {
        "rank": comm.rank,
        "host": comm.hosts[comm.rank],
        "versions": {"mpitrain": __version__, "python": platform.python_version()}
        | {package: _version(package) for package in REQUIRED + OPTIONAL},
        "processor": processor.name(),
        "cores": sorted(mask),
        "threads": runtime.default_threads(comm),
        "nvidia_driver": shutil.which("nvidia-smi") is not None,
        "device": None,
        "bfloat16": None,
        "problems": [],
    }
    # Packages with native code fail in many ways, and each of them is a finding here.
    for package in REQUIRED:
        try:
            if package == "tensorflow":
                found |= _device(comm, found["threads"])
            elif package != "mpi4py":
                importlib.import_module(package)
        except Exception as error:
            reason = " ".join(f"{type(error).__name__}: {error}".split())[:300]
            found["problems"].append(
                f"{package} does not work on {found['host']} ({reason}). Install it again."
            )
    return found


def problems_of(ranks: list[dict[str, Any]]) -> list[str]:
    """What stops training."""
    problems = [problem for rank in ranks for problem in rank["problems"]]
    first = ranks[0]
    for rank in ranks:
        for package in ("mpitrain", "python", *REQUIRED):
            theirs, ours = (r["versions"][package] or "none" for r in (rank, first))
            if theirs != ours:
                problems.append(
                    f"{rank['host']} has {package} {theirs}, but {first['host']} has {ours}. "
                    "Use one environment on all hosts."
                )
    return list(dict.fromkeys(problems))


def warnings_of(ranks: list[dict[str, Any]], links: list[dict[str, Any]]) -> list[str]:
    """What slows training down."""
    warnings = []
    for host in dict.fromkeys(rank["host"] for rank in ranks):
        here = [rank for rank in ranks if rank["host"] == host]
        cores = len({core for rank in here for core in rank["cores"]})
        if len(here) > cores:
            warnings.append(f"{host} runs {len(here)} ranks on {cores} core(s). Fewer ranks will be faster.")
        gpus = Counter(rank["device"] for rank in here if rank["device"] not in (None, "CPU"))
        if any(count > 1 for count in gpus.values()):
            warnings.append(f"Ranks share a GPU on {host}. Start one rank for each GPU.")
        if here[0]["nvidia_driver"] and here[0]["device"] == "CPU":
            warnings.append(
                f"{host} has NVIDIA's driver, but TensorFlow sees no GPU. "
                "Install mpitrain's `cuda` extra, and check CUDA_VISIBLE_DEVICES."
            )
    if len({(rank["processor"], rank["threads"], rank["bfloat16"]) for rank in ranks if rank["device"]}) > 1:
        warnings.append("The ranks differ in processor, threads or bfloat16. The slowest will set the pace.")
    remote = [link for link in links if link["host"] != ranks[0]["host"]]
    for link in remote:
        if link["bytes_per_second"] < median(other["bytes_per_second"] for other in remote) / 2:
            warnings.append(f"The link to {link['host']} has under half the usual speed. Check its network.")
    return warnings


def examine(comm: Comm) -> dict[str, Any]:
    """The object that `--json` prints. Collective. Without a launcher, it starts two ranks to test MPI."""
    launch = launcher.launch()
    found: dict[str, Any] = {"library": None, "launcher": launch.launcher if launch else mpi.find_launcher()}
    links, problems, warnings = [], [], []
    try:
        found["library"] = mpi.library_version()
        if launch:
            links = measure_links(comm)
        elif found["launcher"]:
            links = mpi.try_two_ranks(found["launcher"])
            on_path = shutil.which("mpirun")
            if on_path and not os.path.samefile(on_path, found["launcher"]):
                warnings.append(f"`mpirun` on the PATH is {on_path}. Start jobs with {found['launcher']}.")
        else:
            warnings.append("No mpirun on the PATH. Use the cluster's launcher, or `pip install mpich`.")
    except Failure as failure:
        problems.append(str(failure))
    ranks = comm.collect(_this_rank(comm))
    return {
        "versions": ranks[0]["versions"],
        "mpi": found,
        "ranks": [{key: value for key, value in rank.items() if key != "problems"} for rank in ranks],
        "links": links,
        "warnings": warnings + warnings_of(ranks, links),
        "problems": problems + problems_of(ranks),
    }
