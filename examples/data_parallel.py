"""The controller of `controller.py`, trained by PyTorch's DistributedDataParallel on gloo.

Run `python -m examples.data_parallel`. Each of two processes simulates half of the pendulums.
"""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import undertow as ut
from examples.controller import Controller, starts, train


def work(rank, ranks, steps, folder):
    dist.init_process_group("gloo", (folder / "meeting").as_uri(), world_size=ranks, rank=rank)
    torch.set_num_threads(1)
    ut.config(threads=1)
    torch.manual_seed(0)
    controller = Controller()
    train(DistributedDataParallel(controller), starts().chunk(ranks)[rank], steps)
    if rank == 0:
        torch.save(controller.state_dict(), folder / "weights")
    dist.destroy_process_group()


def train_apart(steps=150, ranks=2):
    controller = Controller()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (ranks, steps, Path(folder)), ranks)
        controller.load_state_dict(torch.load(Path(folder, "weights")))
    return controller


if __name__ == "__main__":
    print(f"cost {train_apart()(starts()).item():.3f}")
