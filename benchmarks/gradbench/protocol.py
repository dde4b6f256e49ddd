"""GradBench's protocol: one JSON object a line, each answered by one with the same id."""

import json
import time
from collections.abc import Callable, Iterable
from typing import Any, TextIO

import numpy as np

from benchmarks.gradbench import evals

Message = dict[str, Any]


def serve(lines: Iterable[str], replies: TextIO) -> None:
    for line in filter(str.strip, lines):
        message = json.loads(line)
        try:
            reply = _encode({"id": message["id"], **_answer(message)})
        except Exception as error:  # the protocol has the tool report a failure and go on
            cause = f"{type(error).__name__}: {error}"
            reply = _encode({"id": message["id"], "success": False, "error": cause})
        print(reply, file=replies, flush=True)


def measure(run: Callable[[], Any], min_runs: int, min_seconds: float) -> tuple[Any, list[int]]:
    """The result, and the nanoseconds of each run. A first run, which compiles, is not timed."""
    output = run()
    timings: list[int] = []
    total = 0
    while len(timings) < max(min_runs, 1) or total < min_seconds * 1e9:
        began = time.perf_counter_ns()
        output = run()
        timings.append(time.perf_counter_ns() - began)
        total += timings[-1]
    return output, timings


def _answer(message: Message) -> Message:
    match message["kind"]:
        case "start":
            return {"tool": "undertow"}
        case "define":
            evals.load(message["module"])
            return {"success": True}
        case "evaluate":
            return _evaluate(message["module"], message["function"], message["input"])
    return {}


def _evaluate(module: str, function: str, given: Any) -> Message:
    limits = given if isinstance(given, dict) else {}
    run = evals.bind(module, function, given)
    output, timings = measure(run, limits.get("min_runs", 1), limits.get("min_seconds", 0))
    return {
        "success": True,
        "output": output,
        "timings": [{"name": "evaluate", "nanoseconds": timing} for timing in timings],
    }


def _encode(reply: Message) -> str:
    return json.dumps(reply, allow_nan=False, default=lambda array: np.asarray(array).tolist())
