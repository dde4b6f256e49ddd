"""ut.ops against eager PyTorch, on the same tensors in the same run.

    python benchmarks/operators.py [WORD ...]    # only the rows whose names hold one of the words

Each time is the least of several, in milliseconds. Both sides go through PyTorch's autograd.
"""

import sys
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import undertow as ut

Operator = Callable[[Tensor], Tensor]
Case = tuple[str, Tensor, Operator, Operator]

REPEATS = 9


def torch_reduce(src: Tensor, index: Tensor, size: int, reduce: str) -> Tensor:
    index = index[:, None].expand_as(src)
    out = src.new_zeros(size, src.shape[1])
    if reduce == "sum":
        return out.scatter_add_(0, index, src)
    if reduce == "prod":
        return out.fill_(1).scatter_reduce_(0, index, src, reduce)
    return out.scatter_reduce_(0, index, src, reduce, include_self=False)


def torch_scatter_softmax(src: Tensor, index: Tensor, size: int) -> Tensor:
    peak = torch_reduce(src.detach(), index, size, "amax")
    exponentials = (src - peak.index_select(0, index)).exp()
    return exponentials / torch_reduce(exponentials, index, size, "sum").index_select(0, index)


def scatter_cases(label: str, rows: int, features: int, hot: bool) -> Iterator[Case]:
    size, src = rows // 10, 0.9 + 0.2 * torch.rand(rows, features)
    index = torch.randint(size, (rows,))
    if hot:
        index[torch.rand(rows) < 0.1] = size // 2
    ours = {"index": index, "dim": 0, "dim_size": size}
    theirs = partial(torch_reduce, index=index, size=size)
    yield (
        f"scatter_sum {label}",
        src,
        partial(ut.ops.scatter_sum, **ours),
        partial(theirs, reduce="sum"),
    )
    product = partial(ut.ops.scatter_mul, **ours), partial(theirs, reduce="prod")
    yield f"scatter_mul {label}", src, *product
    if not hot:
        yield f"scatter_mul {label}, zeros", src * (torch.rand_like(src) > 0.1), *product
    maximum = partial(ut.ops.scatter, **ours, reduce="max"), partial(theirs, reduce="amax")
    yield f"scatter_max {label}", src, *maximum
    softmax = partial(torch_scatter_softmax, index=index, size=size)
    yield f"scatter_softmax {label}", src, partial(ut.ops.scatter_softmax, **ours), softmax
    indptr = functional.pad(torch.bincount(index, minlength=size).cumsum(0), (1, 0))
    segments = partial(torch.segment_reduce, reduce="sum", offsets=indptr)
    yield f"segment_sum_csr {label}", src, partial(ut.ops.segment_sum_csr, indptr=indptr), segments


def cases() -> Iterator[Case]:
    for shape in (4096, 1024), (262144, 16):
        x, label = torch.randn(shape), "x".join(map(str, shape))
        yield f"softmax {label}", x, ut.ops.softmax, partial(torch.softmax, dim=-1)
    x = torch.randn(4096, 1024)
    yield "log_softmax 4096x1024", x, ut.ops.log_softmax, partial(torch.log_softmax, dim=-1)
    yield "dropout 4096x1024", x, ut.ops.dropout, functional.dropout
    yield "relu 4096x1024", x, ut.ops.relu, torch.relu
    yield from scatter_cases("200000x32", 200_000, 32, hot=False)
    yield from scatter_cases("200000x32, hot bucket", 200_000, 32, hot=True)
    yield from scatter_cases("2000000x1", 2_000_000, 1, hot=False)
    yield from scatter_cases("2000000x1, hot bucket", 2_000_000, 1, hot=True)


def least_time(run: Callable[[], object]) -> float:
    run()
    time.sleep(0.05)  # the other library's threads stop spinning
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 1e3 * min(times)


def measure(f: Operator, x: Tensor) -> tuple[float, float]:
    """The time for the value alone, and for value and gradient."""
    leaf, cotangent = x.clone().requires_grad_(), torch.randn_like(f(x))
    return least_time(lambda: f(x)), least_time(
        lambda: torch.autograd.grad(f(leaf), leaf, cotangent)
    )


def main(words: list[str]) -> None:
    torch.manual_seed(0)
    print(f"float32, {torch.get_num_threads()} threads, PyTorch {torch.__version__}\n")
    print("| operator | value: ut | torch | with gradient: ut | torch | speed-up |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, x, ours, theirs in cases():
        if words and not any(word in name for word in words):
            continue
        if not name.startswith("dropout"):
            torch.testing.assert_close(ours(x), theirs(x), rtol=1e-2, atol=1e-5)
        (value, both), (torch_value, torch_both) = measure(ours, x), measure(theirs, x)
        times = " | ".join(f"{t:.1f}" for t in (value, torch_value, both, torch_both))
        print(f"| {name} | {times} | {torch_both / both:.1f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
