"""The PyTorch workloads under torch.compile; loops compile their body only."""

import peer_torch
import torch
from cases import Built, Inputs


def build(case_name: str, inputs: Inputs) -> Built:
    return peer_torch.build(case_name, inputs, torch.compile)
