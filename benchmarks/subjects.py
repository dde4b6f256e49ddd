"""The eight workloads, for benchmarks that vary one thing about them."""

import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import undertow as ut

FOLDER = Path(__file__).parent / "workloads"
sys.path.insert(0, str(FOLDER))  # its files are scripts, which import one another by name

import cases  # noqa: E402
import peer_undertow as ours  # noqa: E402

CASES = cases.CASES


def unchecked_build() -> Callable[..., Any]:
    """`ours.build`, with `checked=False` on each kernel."""
    with mock.patch.object(ut, "kernel", ut.kernel(checked=False)):
        return runpy.run_path(ours.__file__)["build"]  # type: ignore[no-any-return]


def enlarged(name: str, a: dict[str, Any], copies: int) -> dict[str, Any]:
    """Copies of a workload side by side; for wave, that many along each side."""
    shared = {"steps", "centres", "radii"}
    big = {k: v if k in shared else np.concatenate([v] * copies) for k, v in a.items()}
    if name == "wave":
        return {k: v if k in shared else np.tile(v, (1, copies)) for k, v in big.items()}
    for key, target in (("index", "weight"), ("edges", "x0")):
        if key in a:
            shifts = np.arange(copies, dtype=np.int32).repeat(len(a[key])) * len(a[target])
            big[key] = (big[key].T + shifts).T.copy()
    return big
