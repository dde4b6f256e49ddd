"""`atomic_cas`, `atomic_exchange` and `bitcast` on every backend."""

import numpy as np
import pytest

import undertow as ut


@ut.kernel
def insert(keys, table, heads, following, most):
    for i in ut.parallel(len(keys)):
        slot = keys[i] % len(table)
        while ut.atomic_cas(table, slot, -1, keys[i]) not in (-1, keys[i]):
            slot = (slot + 1) % len(table)
        following[i] = ut.atomic_exchange(heads, (keys[i] % 3, 1), i)
        ut.atomic_cas(most, 1, 0, 7)  # Its result is unused.
        seen = ut.i8(0)
        while (found := ut.atomic_cas(most, 0, seen, max(seen, ut.i8(keys[i])))) != seen:
            seen = found


@pytest.mark.parametrize("backend", ["cpu", "cuda-sim", "python"])
def test_a_hash_set_and_linked_lists(backend):
    keys = np.random.default_rng(0).integers(0, 100, 50_000 if backend == "cpu" else 300)
    table, heads, most = np.full(128, -1, np.int32), np.full((3, 2), -1), np.zeros(2, np.int8)
    following = np.zeros_like(keys)
    with ut.config(backend=backend, threads=2, debug=backend == "python"):
        insert(keys, table, heads, following, most)
    assert sorted(table[table >= 0]) == sorted(set(keys)) and most.tolist() == [keys.max(), 7]
    for bucket, k in enumerate(heads[:, 1]):
        members = []
        while k >= 0:
            members.append(k)
            k = following[k]
        assert sorted(members) == np.flatnonzero(keys % 3 == bucket).tolist()


def test_a_gradient_follows_the_path_that_swaps_chose():
    @ut.kernel
    def first_of_each(x, keys):
        taken, own, total = ut.zeros(3, ut.i64), ut.zeros(1, ut.i32), 0.0
        for i in ut.parallel(len(x)):
            if ut.atomic_cas(taken, keys[i], 0, 1) == 0:
                total += x[i] ** 2
        ut.atomic_exchange(own, 0, 2)
        return total * ut.atomic_cas(own, 0, 2, 3) * own[0]

    x, keys = np.arange(1.0, 6), np.array([0, 1, 0, 2, 1])
    value, slope = ut.value_and_grad(first_of_each)(x, keys)
    assert np.count_nonzero(slope) == 3 and value == slope @ x / 2 == 6 * np.sum(x[slope > 0] ** 2)


def test_bitcast_and_bad_operands():
    @ut.kernel
    def bits(x):
        return ut.bitcast(x, ut.u32), ut.bitcast(ut.bitcast(x[0], ut.i32) + 1, ut.f32)

    x = np.array([1.0, -0.0, np.inf], np.float32)
    whole, following = bits(x)
    assert np.array_equal(whole, x.view(np.uint32)) and following == np.nextafter(x[0], 2)
    assert ut.bitcast(1.0, ut.i64) == 1023 << 52
    assert np.array_equal(ut.bitcast(ut.asarray(np.ones(2000)), ut.i64), [1023 << 52] * 2000)
    with pytest.raises(TypeError, match="of one size"):
        bits(x.astype(float))
    with pytest.raises(TypeError, match="only on integers"):
        ut.kernel(lambda x: ut.atomic_cas(x, 0, 1, 2))(x)
