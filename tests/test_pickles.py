"""New pickles name only public paths, and those of the first release still open.

`pickles/0.1.0.json` holds `samples()` as that release pickled it, in base64, for each protocol.
"""

import base64
import copyreg
import io
import json
import pickle
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import pytest

import undertow as ut

OLD_PICKLES = Path(__file__).parent / "pickles/0.1.0.json"
PROTOCOLS = range(pickle.HIGHEST_PROTOCOL + 1)
DTYPES = "bool i8 i16 i32 i64 u8 u16 u32 u64 f16 bf16 f32 f64".split()


def samples():
    return {
        "array": ut.asarray(np.arange(6, dtype=np.float32).reshape(2, 3)).T,
        "halves": ut.full(2, 1.5, ut.bf16),
        "number": ut.asarray(np.array(7)),
        "vector": ut.vec(1.0, 2.0, 3.0),
        "matrix": ut.mat([[np.float32(1), 2], [3, 4]]),
        "dtypes": [getattr(ut, name) for name in DTYPES],
        "types": [ut.vec3, ut.mat23, ut.Vec[7], ut.Mat[5, 1], ut.Const[int], ut.Array, ut.Vec],
        "array types": [
            *(ut.Array[key] for key in (ut.f32, (ut.i8, 2), ut.vec3, (ut.mat33, 1))),
            *(ut.Array[key] for key in (float, Any, (Any, 3))),
        ],
        "functions": [ut.svd, ut.det, ut.random.normal, ut.sum, ut.grad, ut.kernel, ut.config],
        "operators": [ut.ops.relu, ut.ops.scatter_add, ut.ops.dropout],
        "callables": [ut.norm, ut.grad(ut.det), ut.jacobian(ut.det)],
        "error": ut.CompileError("no"),
    }


def assert_same(found, wanted):
    for name in ("array", "halves", "number", "vector", "matrix"):
        assert type(found[name]) is type(wanted[name])
        np.testing.assert_array_equal(
            np.asarray(found[name]), np.asarray(wanted[name]), strict=True
        )
    for name in ("dtypes", "functions", "operators"):
        assert all(a is b for a, b in zip(found[name], wanted[name], strict=True))
    for name in ("types", "array types"):
        assert found[name] == wanted[name]
    for a, b in zip(found["callables"], wanted["callables"], strict=True):
        np.testing.assert_array_equal(a(np.eye(2)), b(np.eye(2)))
    assert repr(found["error"]) == repr(wanted["error"])


class PublicUnpickler(pickle.Unpickler):
    def find_class(self, module, name):
        found = super().find_class(module, name)
        if module.partition(".")[0] == "undertow":
            assert module.removeprefix("undertow") in ("", ".random", ".ops"), (module, name)
            assert name.partition(".")[0] in sys.modules[module].__all__
        return found


def round_trip(value, protocol=None):
    return PublicUnpickler(io.BytesIO(pickle.dumps(value, protocol))).load()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_pickles_of_the_first_release_open(protocol):
    data = base64.b64decode(json.loads(OLD_PICKLES.read_text())[protocol])
    assert_same(pickle.loads(data), samples())


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_new_pickles_name_only_public_paths(protocol):
    assert_same(round_trip(samples(), protocol), samples())


@pytest.mark.parametrize("module", [ut, ut.random, ut.ops], ids=lambda module: module.__name__)
def test_every_public_name_pickles(module):
    for name in set(module.__all__) - {"random"}:
        assert round_trip(getattr(module, name)) == getattr(module, name)


@pytest.mark.parametrize(
    "first",
    [
        "undertow.frontend.vector Vector",
        "undertow.ops.masking dropout",
        "undertow.language.linalg.elimination det",
        "undertow.random uniform",
    ],
)
def test_a_pickle_may_be_the_first_to_import_undertow(first):
    data = "c{}\n{}\n.".format(*first.split()).encode()
    subprocess.run([sys.executable, "-c", f"import pickle; pickle.loads({data})"], check=True)


@ut.kernel
def halve(x: ut.Array[ut.f32], v):
    return x[0] * v


def test_a_vector_of_python_numbers_stays_weak():
    x = np.ones(1, np.float32)
    assert round_trip(halve)(x, round_trip(ut.vec(0.5, 0.5))).dtype == np.float32
    assert halve(x, round_trip(ut.vec(*np.ones(2)))).dtype == np.float64


def test_an_error_keeps_its_classes_and_text(monkeypatch):
    with pytest.raises(TypeError) as caught:
        halve(np.ones(1), 0.5)
    caught.value.add_note("a note")
    # Dask, which other tests import, makes errors pickle together with those that caused them.
    monkeypatch.delitem(copyreg.dispatch_table, type(caught.value), raising=False)
    copy = round_trip(caught.value)
    assert type(copy) is type(caught.value) and isinstance(copy, ut.CompileError)
    assert str(copy) == str(caught.value) and copy.__notes__ == ["a note"]


MAIN = """
import pickle
import undertow as ut

@ut.kernel
def double(x):
    return 2 * x

data = pickle.dumps(double)
assert b"undertow" not in data and pickle.loads(data)(4) == 8
"""


def test_a_kernel_of_a_script_is_pickled_by_name(tmp_path):
    (script := tmp_path / "script.py").write_text(MAIN)
    subprocess.run([sys.executable, script], check=True)
