"""`ut.ops` on tensors."""

from typing import Any

import torch

from undertow.interop.operators import OPERATORS
from undertow.interop.torch.calling import call
from undertow.interop.torch.targets import find_target
from undertow.interop.torch.tensors import as_tensor


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def on_tensors(name: str, /, *args: Any, **kwargs: Any) -> Any:
    operator = OPERATORS[name]
    given = operator.bind(args, kwargs)
    for key in operator.array_parameters.intersection(given):
        if given[key] is not None:
            given[key] = as_tensor(given[key])
    out = operator.bind(args, kwargs).get("out") if operator.writes_out else None
    if out is None:
        return call(find_target(name), (), given)
    if not isinstance(out, torch.Tensor):
        raise TypeError(f"`out` must be a tensor, as other arguments are, not {type(out).__name__}")
    result = call(find_target(name), (), given | {"out": out.clone()})
    return (out.copy_(result[0]), *result[1:]) if type(result) is tuple else out.copy_(result)
