"""The demo's inversion, with the medium cut into strips: one for each MPI rank.

Run `mpiexec -n 2 python -m examples.split_domain`; it writes split_domain.png.
"""

from pathlib import Path

import numpy as np
from mpi4py import MPI

import undertow as ut
from undertow import mpi
from undertow.demo import figure, maps
from undertow.demo.inversion import fit
from undertow.demo.waves import Survey, fire_and_listen, step

WORLD = MPI.COMM_WORLD


def record(survey, hidden):
    """Returns what the receivers in this rank's strip record. It has a halo row on each side."""
    own = np.array_split(np.arange(1, len(survey.damping) - 1), WORLD.size)[WORLD.rank]
    rows = slice(own[0] - 1, own[-1] + 2)
    speed, damping = survey.speed(hidden)[rows], survey.damping[rows]
    sources, receivers = (
        np.asarray(x) - (rows.start, 0) for x in (survey.sources, survey.receivers)
    )
    receivers = receivers[np.isin(receivers[:, 0] + rows.start, own)]
    sources[~np.isin(sources[:, 0] + rows.start, own)] = 0  # No stencil reads that corner.

    now, then = (ut.zeros((len(sources), *speed.shape), ut.f32) for _ in range(2))
    traces = ut.zeros((survey.steps, len(sources), len(receivers)), ut.f32)
    for t in range(survey.steps):
        step(now, then, speed, damping)
        now, then = then, now
        fire_and_listen(now, sources, survey.pulse, receivers, traces, t)
        mpi.exchange_halo(now, axis=1)
    return traces


def objective(truth):
    """Returns the whole misfit and its gradient, which are the same on every rank."""
    survey = Survey(len(truth))
    recorded = record(survey, truth.astype(np.float32))
    mine = ut.value_and_grad(lambda guess: ut.sum((record(survey, guess) - recorded) ** 2))
    return lambda guess: [mpi.allreduce(x) for x in mine(guess)]


if __name__ == "__main__":
    truth = maps.whirlpool(96)
    result = fit(objective(truth), truth, iterations=30, progress=WORLD.rank == 0)
    if WORLD.rank == 0:
        figure.draw(result, Path("split_domain.png"))
        print(f"The misfit fell {result.reduction:,.0f}-fold; wrote split_domain.png")
