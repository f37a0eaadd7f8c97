"""The doctor's findings, for people."""

from itertools import groupby
from typing import Any

from mpitrain.text import align


def _abilities(tried: dict[str, Any]) -> list[str]:
    trials = "not run" if tried["failures"] is None else "failed" if tried["failures"] else "passed"
    return [{True: "yes", False: "no", None: "unknown"}[tried["bfloat16"]], trials]


def _ranks(ranks: list[dict[str, Any]], spare_cards: list[dict[str, Any]]) -> list[str]:
    def describe(rank: dict[str, Any]) -> list[str]:
        device = rank["processor"] if rank["device"] == "CPU" else rank["device"] or "unknown"
        return [rank["host"], device, str(len(rank["cores"])), str(rank["threads"]), *_abilities(rank)]

    rows = [["rank", "host", "device", "cores", "threads", "fast bfloat16", "trial step"]]
    for cells, alike in groupby(ranks, describe):
        first, *others = (rank["rank"] for rank in alike)
        rows.append([f"{first}-{others[-1]}" if others else str(first), *cells])
    rows += [["spare", ranks[0]["host"], card["device"], "", "", *_abilities(card)] for card in spare_cards]
    return align(rows, left=3)


def _links(links: list[dict[str, Any]]) -> list[str]:
    rows = [["link", "latency", "speed"]]
    for link in links:
        speed = link["bytes_per_second"] * 8 / 1e9
        where = f"rank 0 to rank {link['rank']} on {link['host']}"
        rows.append([where, f"{link['latency'] * 1e6:.1f} us", f"{speed:.{2 if speed < 10 else 0}f} Gbit/s"])
    return align(rows)


def format_findings(found: dict[str, Any]) -> str:
    versions = found["versions"]
    installed = [f"{name} {version}" for name, version in versions.items() if version]
    rows = [
        ["" if start else "Versions", ", ".join(installed[start : start + 5])]
        for start in range(0, len(installed), 5)
    ]
    if missing := [name for name, version in versions.items() if not version]:
        rows.append(["Not installed", ", ".join(missing)])
    rows += [
        ["MPI library", found["mpi"]["library"] or "none"],
        ["Launcher", found["mpi"]["launcher"] or "none"],
    ]
    lines = align(rows, left=2)
    lines += ["", *_ranks(found["ranks"], found["spare_cards"]), ""]
    if found["links"]:
        lines += [*_links(found["links"]), ""]
    lines += [f"{kind}: {text}" for kind in ("warning", "problem") for text in found[f"{kind}s"]]
    if not found["problems"]:
        lines.append("No problems found.")
    return "\n".join(lines)
