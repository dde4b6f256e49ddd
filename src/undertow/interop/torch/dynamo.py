"""Keeps torch.compile out of undertow's own Python."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._dynamo.eval_frame import skip_code
from torch.compiler import is_dynamo_compiling


def uncompiled(f: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.disable`, but it costs little while nothing is being compiled."""
    disabled = torch.compiler.disable(f)

    def run(*args: Any) -> Any:
        return disabled(*args) if is_dynamo_compiling() or get_eval_frame_callback() else f(*args)

    skip_code(run.__code__)
    return run
