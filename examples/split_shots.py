"""The demo's inversion, with its shots shared among the workers of a local Dask cluster.

Run `python -m examples.split_shots`; it writes split_shots.png.
"""

from pathlib import Path

import numpy as np
from dask.distributed import Client

import undertow as ut
from undertow.demo import figure, maps
from undertow.demo.inversion import fit
from undertow.demo.waves import Survey


def record(truth, shots):
    return np.asarray(Survey(len(truth)).record(truth.astype(np.float32), shots))


def share(guess, recorded, shots):
    """Returns the misfit of some shots, and its gradient."""
    survey = Survey(len(guess))
    with ut.config(threads=1):
        return ut.value_and_grad(lambda x: ut.sum((survey.record(x, shots) - recorded) ** 2))(guess)


def objective(client, truth):
    workers = len(client.nthreads())
    shots = [slice(k, None, workers) for k in range(workers)]
    recorded = client.map(record, [truth] * workers, shots)  # These stay with the workers.

    def value_and_grad(guess):
        shares = client.gather(client.map(share, [guess] * workers, recorded, shots))
        return [sum(parts) for parts in zip(*shares, strict=True)]

    return value_and_grad


def cluster():
    return Client(n_workers=2, threads_per_worker=1, dashboard_address=None)


if __name__ == "__main__":
    truth = maps.whirlpool(96)
    with cluster() as client:
        result = fit(objective(client, truth), truth, iterations=30)
    figure.draw(result, Path("split_shots.png"))
    print(f"The misfit fell {result.reduction:,.0f}-fold; wrote split_shots.png")
