"""Two ways to make a test of a kernel: it means what Python means, or it fails at a marked line."""

import copy
import dataclasses
import enum
import inspect
import re
from unittest import mock

import numpy as np
import pytest

import undertow as ut
from undertow.frontend.hooks import hooks

X = np.array([0.5, -1.25, 3.0, 0.0, 2.5, -0.75, 7.0])
K = np.array([3, -2, 0, 7, -5, 1, 4])
M = np.cos(np.arange(12.0)).reshape(4, 3)


def as_python(f, args):
    with mock.patch.object(hooks, "call_func", lambda g, a, k: g.py_func(*a, **k)):
        with np.errstate(all="ignore"):
            return f(*args)


def assert_same(actual, expected, dtypes):
    if dataclasses.is_dataclass(expected):
        actual, expected = dataclasses.astuple(actual), dataclasses.astuple(expected)
    if isinstance(expected, dict):
        actual, expected = [*actual.items()], [*expected.items()]
    if isinstance(expected, tuple | list):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, dtypes)
    elif expected is None or callable(expected) or isinstance(expected, str | enum.Enum):
        assert repr(actual) == repr(expected)
    else:
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert actual.shape == expected.shape
        assert actual.dtype == expected.dtype or not dtypes
        if expected.dtype.kind in "fc":
            tolerance = 8 * np.finfo(expected.dtype).eps
            np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(actual, expected)


def agrees(*calls, dtypes=False):
    """For each tuple of arguments, the kernel returns and writes what the plain function does."""

    def make(f):
        def test():
            kernel = ut.kernel(f)
            for args in calls:
                ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
                assert_same(kernel(*ours), as_python(f, theirs), dtypes)
                assert_same(ours, theirs, dtypes)

        return test

    return make


def fails(pattern, *args, error=ut.CompileError):
    """Calling the kernel raises `error`, which shows the line that is marked `# here`."""

    def make(f):
        def test():
            with pytest.raises(error, match=f"(?s){pattern}") as caught:
                ut.kernel(f)(*copy.deepcopy(args))
            lines, first = inspect.getsourcelines(f)
            (marked,) = [k for k, line in enumerate(lines) if re.search(r"# here\b", line)]
            where = f'File "{f.__code__.co_filename}", line {first + marked}\n'
            assert f"{where}    {lines[marked].strip()}" in str(caught.value)

        return test

    return make
