"""What forward mode and second derivatives cost: `python -m benchmarks.orders`."""

from typing import Any

import undertow as ut
from benchmarks.subjects import CASES, ours
from benchmarks.timing import least, table


def subject(name: str) -> tuple[Any, Any, tuple[Any]]:
    """The program, its loss, and their arguments."""
    a = {k: v if k == "steps" else ut.asarray(v) for k, v in CASES[name].inputs("full").items()}

    def program(varied: dict[str, Any]) -> Any:
        return ours.PROGRAMS[name](a | varied)

    def loss(varied: dict[str, Any]) -> Any:
        return ours.weighted_sum(program(varied).reshape(-1), a["weight"].reshape(-1))

    return program, loss, ({k: a[k] for k in CASES[name].wrt},)


def row(name: str) -> list[Any]:
    program, loss, point = subject(name)
    forward, jvp, grad, hvp = least(
        lambda: program(*point),
        lambda: ut.jvp(program, point, point),
        lambda: ut.grad(loss)(*point),
        lambda: ut.hvp(loss, point, point),
    )
    return [name, jvp / forward, hvp / grad]


if __name__ == "__main__":
    headings = ["workload", "jvp / forward", "hvp / grad"]
    table(headings, map(row, ["nbody", "wave", "raymarch"]))
