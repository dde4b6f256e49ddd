"""Each workload's forward run against this machine's limits: `python -m benchmarks.limits`.

The limits are the best rates of two plain kernels. A workload is credited only with the bytes of
its inputs and output, or with the operations in its source, where `exp` or `sqrt` counts as one.
"""

from typing import Any

import numpy as np

import undertow as ut
from benchmarks.subjects import CASES, cases, ours
from benchmarks.timing import least, table

CHAINS, LINKS = (4, 5, 6, 8, 12), 2000


@ut.kernel
def triad(x: Any, y: Any, out: Any) -> None:
    for i in ut.parallel(x.shape[0]):
        out[i] = x[i] + 2.0 * y[i]


def multiply_add_rate(chains: int) -> float:
    """In GFLOP/s. Too few chains wait on one another, and too many do not fit in the registers."""
    vectors = ut.Array[ut.Vec[chains]]

    @ut.kernel
    def multiply_adds(x: vectors) -> None:
        for i in ut.parallel(x.shape[0]):
            v = x[i]
            for _ in range(LINKS):
                v = v * 0.5 + 1.0
            x[i] = v

    x = np.ones((4096, chains), np.float32)
    return 2 * LINKS * x.size / least(lambda: multiply_adds(x))[0] / 1e6


@ut.kernel
def distances_taken(dirs: ours.Vectors, centres: ours.Vectors, radii: Any) -> int:
    count = 0
    for r in ut.parallel(dirs.shape[0]):
        t = 0.0
        for _ in range(cases.MAX_STEPS):
            count += 1
            d = ours.distance(ut.vec(*cases.EYE) + dirs[r] * t, centres, radii)
            if d < cases.HIT or t > cases.FAR:
                break
            t += d
    return count


def operations(name: str, a: dict[str, Any]) -> Any:
    """None for a workload that memory bounds."""
    match name:
        case "nbody":
            return 19 * len(a["pos"]) ** 2
        case "wave":
            return 11 * a["u0"].size * a["steps"]
        case "springs":
            return (21 * len(a["edges"]) + 19 * len(a["x0"])) * a["steps"]
        case "raymarch":
            return (13 * cases.SPHERES + 9) * distances_taken(a["dirs"], a["centres"], a["radii"])


def row(name: str, bandwidth: float, peak: float) -> list[Any]:
    inputs = CASES[name].inputs("full")
    (time,) = least(ours.build(name, inputs)[0])
    work, limit, unit = operations(name, inputs), peak, "GFLOP/s"
    if work is None:  # `weight` is as large as the output
        work, limit, unit = sum(x.nbytes for x in inputs.values()), bandwidth, "GB/s"
    rate = work / time / 1e6
    return [name, f"{rate:.0f} {unit}", f"{limit:.0f} {unit}", f"{rate / limit:.0%}"]


def main() -> None:
    x, y, out = (ut.ones(1 << 22, ut.f32) for _ in range(3))
    bandwidth = 12 * x.size / least(lambda: triad(x, y, out))[0] / 1e6
    peak = max(map(multiply_add_rate, CHAINS))
    table(["forward", "rate", "limit", "share"], (row(n, bandwidth, peak) for n in CASES))


if __name__ == "__main__":
    main()
