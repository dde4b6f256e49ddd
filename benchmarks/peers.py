"""The eight workloads beside every peer: `python -m benchmarks.peers [CHART.png]`."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.subjects import CASES, FOLDER
from benchmarks.timing import table

NAMES = {
    "peer_undertow": "undertow",
    "peer_jax": "JAX",
    "peer_torch": "PyTorch",
    "peer_taichi": "Taichi",
    "peer_warp": "Warp",
    "peer_drjit": "Dr.Jit",
}
Results = dict[str, dict[str, Any]]  # of one workload, by library


def measure() -> dict[str, Results]:
    """Only results that agree with the reference count."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.json")
        command = [sys.executable, FOLDER / "run.py", "--impl", *NAMES, "--json", path]
        subprocess.run(command, stdout=sys.stderr, check=False)
        rows = [row for row in json.loads(path.read_text()) if row["status"] == "ok"]
    return {case: {NAMES[r["impl"]]: r for r in rows if r["case"] == case} for case in CASES}


def fastest_peer(results: Results, measure: str = "value_grad_ms") -> Any:
    return min(
        (row for name, row in results.items() if name != "undertow"), key=lambda r: r[measure]
    )


def speed_up(results: Results, measure: str = "value_grad_ms") -> float:
    return float(fastest_peer(results, measure)[measure] / results["undertow"][measure])


def report(found: dict[str, Results]) -> None:
    for title, measure in ("value and gradient", "value_grad_ms"), ("forward", "forward_ms"):
        rows = (
            [
                case,
                *(r[n][measure] if n in r else "-" for n in NAMES.values()),
                speed_up(r, measure),
            ]
            for case, r in found.items()
        )
        table([f"{title}, ms", *NAMES.values(), "fastest peer / undertow"], rows)
        mean = statistics.geometric_mean(speed_up(r, measure) for r in found.values())
        print(f"\nThe geometric mean of the last column is {mean:.2f}.\n")
    table(
        [
            "undertow",
            "gradient / forward",
            "first call, s",
            "Taichi's",
            "peak MiB",
            "fastest peer's",
        ],
        (
            [
                case,
                r["undertow"]["value_grad_ms"] / r["undertow"]["forward_ms"],
                *(r[name]["first_call_s"] for name in ("undertow", "Taichi")),
                *(row["peak_rss_mb"] for row in (r["undertow"], fastest_peer(r))),
            ]
            for case, r in found.items()
        ),
    )


def draw(found: dict[str, Results], path: str) -> None:
    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, marker in zip([*NAMES.values()][1:], "os^Dv", strict=True):
        times = {
            case: r[name]["value_grad_ms"] / r["undertow"]["value_grad_ms"]
            for case, r in found.items()
            if name in r
        }
        axes.plot(times.values(), times.keys(), marker, label=name)
    axes.axvline(1, color="black", label="undertow")
    axes.set(xscale="log", xlabel="time for value and gradient, as a multiple of undertow's")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    report(results := measure())
    if sys.argv[1:]:
        draw(results, sys.argv[1])
