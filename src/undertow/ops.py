"""Operators written as kernels: scatters, segments, dropout and transfer functions.

Each returns the kind of array that it was given. On PyTorch tensors it takes part in autograd.
"""

import undertow.library.ops.in_kernels  # noqa: F401  (It defines some operators inside kernels.)
from undertow.library.ops.by_name import scatter, segment_coo, segment_csr
from undertow.library.ops.coo import (
    gather_coo,
    segment_max_coo,
    segment_mean_coo,
    segment_min_coo,
    segment_sum_coo,
)
from undertow.library.ops.csr import (
    gather_csr,
    segment_max_csr,
    segment_mean_csr,
    segment_min_csr,
    segment_sum_csr,
)
from undertow.library.ops.dropout import dropout
from undertow.library.ops.extrema import scatter_max, scatter_min
from undertow.library.ops.products import scatter_mul
from undertow.library.ops.softmax import log_softmax, softmax, softmax_derivative
from undertow.library.ops.statistics import (
    scatter_log_softmax,
    scatter_logsumexp,
    scatter_softmax,
    scatter_std,
)
from undertow.library.ops.sums import scatter_mean, scatter_sum
from undertow.library.ops.transfer import angle, relu, relu_derivative
from undertow.pickles import publish

scatter_add = scatter_sum
segment_add_coo = segment_sum_coo
segment_add_csr = segment_sum_csr

__all__ = [
    "angle",
    "dropout",
    "gather_coo",
    "gather_csr",
    "log_softmax",
    "relu",
    "relu_derivative",
    "scatter",
    "scatter_add",
    "scatter_log_softmax",
    "scatter_logsumexp",
    "scatter_max",
    "scatter_mean",
    "scatter_min",
    "scatter_mul",
    "scatter_softmax",
    "scatter_std",
    "scatter_sum",
    "segment_add_coo",
    "segment_add_csr",
    "segment_coo",
    "segment_csr",
    "segment_max_coo",
    "segment_max_csr",
    "segment_mean_coo",
    "segment_mean_csr",
    "segment_min_coo",
    "segment_min_csr",
    "segment_sum_coo",
    "segment_sum_csr",
    "softmax",
    "softmax_derivative",
]
publish(__name__)
