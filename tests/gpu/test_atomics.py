"""Colliding updates of every kind and dtype, against NumPy."""

import numpy as np
import pytest

import undertow as ut

DTYPES = ["i8", "u8", "i16", "i32", "u32", "i64", "f16", "bf16", "f32", "f64"]
BUCKETS = 71  # too many for each thread to keep a copy


@ut.kernel
def collide(terms, factors, index, sums, products, least, greatest):
    for i in ut.parallel(index.shape[0]):
        ut.atomic_add(sums, index[i], terms[i])
        ut.atomic_mul(products, index[i], factors[i])
        ut.atomic_min(least, index[i], terms[i])
        ut.atomic_max(greatest, index[i], terms[i])


def run(device, terms, factors, index):
    """Each result has an element on either side, in the same word if it is narrow."""
    memory = [ut.ones(BUCKETS + 2, terms.dtype, device) for _ in range(4)]
    inputs = [ut.asarray(x, device=device) for x in (terms, factors, index)]
    collide(*inputs, *(row[1:-1] for row in memory))
    return [np.asarray(row).astype(float) for row in memory]


def expected(terms, factors, index):
    rows = [np.ones(BUCKETS + 2) for _ in range(4)]
    updates = (np.add, terms), (np.multiply, factors), (np.minimum, terms), (np.maximum, terms)
    with np.errstate(invalid="ignore"):
        for row, (update, values) in zip(rows, updates, strict=True):
            update.at(row, index + 1, values.astype(float))
    return rows


def operands(name):
    """Small integers, so that every order of updates gives the same, exact, result."""
    rng, dtype, count = np.random.default_rng(0), getattr(ut, name), 40 * BUCKETS
    signed = not name.startswith("u")
    factors = np.where(np.arange(count) < 3 * BUCKETS, 2, -1 if signed else 1)
    terms = rng.integers(-3 * signed, 4, count)
    return terms.astype(dtype), factors.astype(dtype), np.arange(count) % BUCKETS


@pytest.mark.parametrize("name", DTYPES)
def test_every_kind(device, name):
    np.testing.assert_array_equal(run(device, *operands(name)), expected(*operands(name)))


@pytest.mark.parametrize("name", ["f16", "bf16", "f32", "f64"])
def test_nan_spreads_and_ends_the_loop(device, name):
    terms, factors, index = operands(name)
    terms[5] = factors[5] = np.nan
    np.testing.assert_array_equal(
        run(device, terms, factors, index), expected(terms, factors, index)
    )


def test_subnormal_terms_are_not_flushed(device):
    _, factors, index = operands("f32")
    terms, sums = np.full(index.size, 2.0**-149, np.float32), ut.zeros(BUCKETS, ut.f32, device)
    inputs = [ut.asarray(x, device=device) for x in (terms, factors, index)]
    collide(*inputs, sums, *(ut.ones_like(sums) for _ in range(3)))
    assert np.asarray(sums).tolist() == [40 * 2.0**-149] * BUCKETS


@pytest.mark.parametrize("name", ["i16", "i64"])
def test_tickets_are_all_different(device, name):
    @ut.kernel
    def draw(counter, tickets):
        for i in ut.parallel(tickets.shape[0]):
            tickets[i] = ut.atomic_add(counter, 1, 1)

    counter, tickets = ut.zeros(3, getattr(ut, name), device), ut.zeros(3001, ut.i64, device)
    draw(counter, tickets)
    assert counter.tolist() == [0, 3001, 0]
    assert sorted(tickets.tolist()) == list(range(3001))


@pytest.mark.parametrize("name", DTYPES)
def test_assembles(name, assembler):
    terms, factors, index = operands(name)
    results = [np.ones(BUCKETS, terms.dtype) for _ in range(4)]
    ptx = collide.inspect(terms, factors, index, *results, stage="ptx")
    assert ".cas.b" in ptx
    assert assembler.assemble(ptx, 80) == 0
