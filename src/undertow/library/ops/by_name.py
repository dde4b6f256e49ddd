"""`scatter`, `segment_coo` and `segment_csr`, which take the reduction as a string."""

from collections.abc import Callable
from typing import Any

from undertow.library.ops import coo, csr, extrema, products, sums
from undertow.library.ops.arguments import require_choice

_SCATTER = {
    "sum": sums.scatter_sum,
    "add": sums.scatter_sum,
    "mul": products.scatter_mul,
    "mean": sums.scatter_mean,
    "min": extrema.scatter_min,
    "max": extrema.scatter_max,
}
_COO = {
    "sum": coo.segment_sum_coo,
    "add": coo.segment_sum_coo,
    "mean": coo.segment_mean_coo,
    "min": coo.segment_min_coo,
    "max": coo.segment_max_coo,
}
_CSR = {
    "sum": csr.segment_sum_csr,
    "add": csr.segment_sum_csr,
    "mean": csr.segment_mean_csr,
    "min": csr.segment_min_csr,
    "max": csr.segment_max_csr,
}


def _values(table: dict[str, Callable[..., Any]], reduce: str, *args: Any) -> Any:
    name = require_choice(reduce, table, "reduce")
    result = table[name](*args)
    return result[0] if name in ("min", "max") else result


def scatter(
    src: Any, index: Any, dim: int = -1, out: Any = None, dim_size: Any = None, reduce: str = "sum"
) -> Any:
    """Calls `scatter_sum`, `_mul`, `_mean`, `_min` or `_max`. Only the values are returned."""
    return _values(_SCATTER, reduce, src, index, dim, out, dim_size)


def segment_coo(
    src: Any, index: Any, out: Any = None, dim_size: Any = None, reduce: str = "sum"
) -> Any:
    """Calls `segment_sum_coo`, or its mean, min or max. Only the values are returned."""
    return _values(_COO, reduce, src, index, out, dim_size)


def segment_csr(src: Any, indptr: Any, out: Any = None, reduce: str = "sum") -> Any:
    """Calls `segment_sum_csr`, or its mean, min or max. Only the values are returned."""
    return _values(_CSR, reduce, src, indptr, out)
