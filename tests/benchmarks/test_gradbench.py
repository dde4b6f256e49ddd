"""The GradBench tool: its protocol, and each eval against something independent."""

import io
import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from benchmarks.gradbench import evals, inputs
from benchmarks.gradbench.protocol import serve


def converse(*messages):
    lines = [json.dumps({"id": n, **m}, default=np.ndarray.tolist) for n, m in enumerate(messages)]
    replies = io.StringIO()
    serve(lines, replies)
    answers = [json.loads(line) for line in replies.getvalue().splitlines()]
    assert [answer.pop("id") for answer in answers] == list(range(len(messages)))
    return answers


def request(module, function, given):
    return {"kind": "evaluate", "module": module, "function": function, "input": given}


def evaluate(module, function, given):
    (answer,) = converse(request(module, function, given))
    assert answer["success"], answer["error"]
    return answer["output"]


def generate(name, *size):
    return getattr(inputs, name)(np.random.default_rng(0), *size)


def differences(f, given, key):
    """The central differences of `f` in each element of `given[key]`, along the last axis."""
    x = np.asarray(given[key], float)
    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    slopes = [np.subtract(f(given | {key: x + h}), f(given | {key: x - h})) / 2e-6 for h in steps]
    return np.stack(slopes, axis=-1)


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)


def test_the_tool_answers_each_line_before_it_reads_the_next():
    command = [sys.executable, "-m", "benchmarks.gradbench"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], **pipes) as tool:

        def ask(**message):
            print(json.dumps(message), file=tool.stdin, flush=True)
            return json.loads(tool.stdout.readline())

        assert ask(id=0, kind="start") == {"id": 0, "tool": "undertow"}
        assert ask(id=1, kind="define", module="hello") == {"id": 1, "success": True}
        assert ask(id=2, **request("hello", "double", 3))["output"] == 6
        assert ask(id=3, kind="analysis", of=2, valid=True) == {"id": 3}
    assert tool.returncode == 0


def test_a_failure_is_reported_and_the_tool_goes_on():
    *failures, last = converse(
        {"kind": "define", "module": "nothing"},
        request("hello", "cube", 1),
        request("lse", "primal", {}),
        request("hello", "square", 1e200),
        request("hello", "square", 3),
    )
    assert [failure["success"] for failure in failures] == [False] * 4
    assert "no eval 'nothing'" in failures[0]["error"] and "'cube'" in failures[1]["error"]
    assert last["output"] == 9


def test_runs_repeat_until_both_minimums_are_met():
    by_count, by_time = converse(
        request("lse", "primal", {"x": [1], "min_runs": 5, "min_seconds": 0}),
        request("lse", "primal", {"x": [1], "min_runs": 1, "min_seconds": 0.002}),
    )
    assert [timing["name"] for timing in by_count["timings"]] == ["evaluate"] * 5
    assert sum(timing["nanoseconds"] for timing in by_time["timings"]) >= 2_000_000


def test_lse():
    given = {"x": 1000 * generate("lse", 37)["x"]}
    close(evaluate("lse", "primal", given), logsumexp(given["x"]))
    close(evaluate("lse", "gradient", given), softmax(given["x"]))


def test_llsq():
    given = generate("llsq", 21, 5)
    t = np.arange(-10, 11) / 10
    powers = np.vander(t, 5, increasing=True)
    residual = powers @ given["x"] - np.sign(t)
    close(evaluate("llsq", "primal", given), residual @ residual / 2)
    close(evaluate("llsq", "gradient", given), residual @ powers)


@pytest.mark.parametrize("size", [1, 4])
def test_det(size):
    given = generate("det", size)
    a = given["A"].reshape(size, size)
    close(evaluate("det", "primal", given), np.linalg.det(a))
    close(evaluate("det", "gradient", given), np.linalg.det(a) * np.linalg.inv(a).T.ravel())


def test_ode_is_exact_up_to_the_fourth_power():
    given = generate("ode", 4, 3)
    exact = np.cumprod(2 * given["x"]) / [math.factorial(n) for n in range(1, 5)]
    close(evaluate("ode", "primal", given), exact)
    close(evaluate("ode", "gradient", given), exact[-1] / given["x"])


def test_kmeans():
    given = generate("kmeans", 3, 20, 2)
    points, centroids = given["points"], given["centroids"]
    distances = ((points[:, None] - centroids) ** 2).sum(2)
    means = [points[distances.argmin(1) == j].mean(0) for j in range(3)]
    close(evaluate("kmeans", "cost", given), distances.min(1).sum())
    close(evaluate("kmeans", "dir", given), centroids - means)


def test_gmm():
    given = generate("gmm", 3, 2, 11) | {"m": 2, "gamma": 0.7}
    for key, slope in evaluate("gmm", "jacobian", given).items():
        expected = differences(lambda moved: evaluate("gmm", "objective", moved), given, key)
        close(np.ravel(slope), expected)


def test_lstm():
    given = generate("lstm", 2, 5, 3)
    parts = [
        differences(lambda moved: evaluate("lstm", "objective", moved), given, key)
        for key in ("main_params", "extra_params")
    ]
    close(evaluate("lstm", "jacobian", given), np.concatenate(parts))


@pytest.mark.parametrize("turned", [True, False])
def test_ba(turned):
    given = generate("ba", 2, 3, 12)
    given["cam"][:3] *= turned

    def error(moved):
        return evaluate("ba", "objective", moved)["reproj_error"]["elements"]

    matrix = evaluate("ba", "jacobian", given)
    block = np.hstack([differences(error, given, key) for key in ("cam", "x", "w")])
    close(matrix["vals"], [*block.ravel(), -2 * given["w"]])
    assert matrix["cols"] == [*range(11), 22, 23, 24, 31] * 2 + [42]
    assert matrix["rows"] == [*range(0, 360, 15), *range(360, 366), 372]


@pytest.mark.parametrize("complicated", [True, False])
def test_ht(complicated):
    given = generate("ht", 5, 3) | ({} if complicated else {"us": []})

    def errors(moved):
        return evaluate("ht", "objective", moved)

    expected = differences(errors, given, "theta")
    if complicated:
        expected = np.hstack([differences(errors, given, "us").reshape(9, 3, 2).sum(1), expected])
    close(evaluate("ht", "jacobian", given), expected)


@pytest.mark.parametrize("modes", evals.load("particle").FUNCTIONS)
def test_nested_derivatives_reach_the_published_answers(modes):
    assert evaluate("particle", modes, {"w": 0.0}) == pytest.approx(0.2071918746486116, rel=1e-6)
    found = evaluate("saddle", modes, {"start": [1, 1]})
    assert found == pytest.approx([8.246324826140356e-06] * 4, rel=1e-6)
