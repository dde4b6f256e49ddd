"""The statistics of `ut.random`. Seeds are fixed, so a test that passes once always does."""

import numpy as np
import pytest
from scipy import stats

import undertow as ut

COUNT = 2**20
UNLIKELY = 1e-4


@ut.kernel
def fill(f, seed, out):
    for i in ut.parallel(out.shape[0]):
        out[i] = f(seed, i)


@ut.kernel
def fill_grid(seed, out):
    for i, j in ut.parallel(*out.shape):
        out[i, j] = ut.random.uniform(seed, i, j)


@ut.kernel
def bits_of(inputs, out):
    for i in ut.parallel(out.shape[0]):
        out[i] = ut.random.bits(inputs[i, 0], inputs[i, 1], inputs[i, 2])


@ut.kernel
def fill_integers(low, high, out):
    for i in ut.parallel(out.shape[0]):
        out[i] = ut.random.randint(3, low, high, i)


def draw(f, seed=0, count=COUNT, dtype=np.float64):
    out = np.empty(count, dtype)
    fill(f, seed, out)
    return out


def assert_even(cells, count):
    """Neither lumpier nor smoother than chance."""
    p = stats.chisquare(np.bincount(cells.ravel(), minlength=count)).pvalue
    assert UNLIKELY < p < 1 - UNLIKELY


def assert_independent(u, v):
    assert_even((u * 128).astype(int) * 128 + (v * 128).astype(int), 128**2)


@pytest.mark.parametrize("seed", [0, 1, -1, 2**40])
def test_uniform_is_even_and_independent_along_its_counter(seed):
    u = draw(ut.random.uniform, seed)
    assert 0 <= u.min() and u.astype(np.float32).max() < 1
    assert stats.kstest(u, "uniform").pvalue > UNLIKELY
    for lag in (1, 2, 3, 256, 2**16):
        pairs = u[: len(u) // (2 * lag) * 2 * lag].reshape(-1, 2, lag)
        assert_independent(pairs[:, 0], pairs[:, 1])


def test_no_frequency_stands_out_in_any_bit():
    words = draw(ut.random.bits, count=2**17, dtype=np.uint32)
    for bit in range(32):
        power = np.abs(np.fft.rfft((words >> bit & 1) * 2.0 - 1)) ** 2 / len(words)
        assert power.max() < np.log(32 * len(power) / UNLIKELY)


def test_words_repeat_as_often_as_chance_has_them():
    words = draw(ut.random.bits, dtype=np.uint32)
    low, high = stats.poisson(COUNT**2 / 2**33).interval(1 - UNLIKELY)
    assert low <= COUNT - len(np.unique(words)) <= high


def test_seeds_counters_and_distributions_give_independent_streams():
    u = draw(ut.random.uniform, 7)
    assert_independent(u, draw(ut.random.uniform, 8))
    assert_independent(u, stats.norm.cdf(draw(ut.random.normal, 7)))
    grid = np.empty((1024, 1024))
    fill_grid(7, grid)
    upper = np.triu_indices(1024, 1)
    assert_independent(grid[upper], grid.T[upper])
    assert_independent(grid[::2], grid[1::2])
    assert_independent(grid[:, ::2], grid[:, 1::2])


def test_every_bit_of_the_seed_and_the_counters_flips_half_of_the_result():
    count = 4096
    inputs = np.stack([np.arange(count) % 5, np.arange(count), np.arange(count) % 7], 1)
    inputs, before, after = inputs.astype(np.uint64), *np.empty((2, count), np.uint32)
    bits_of(inputs, before)
    for column, bit in np.ndindex(3, 64):
        changed = inputs.copy()
        changed[:, column] ^= np.uint64(1 << bit)
        bits_of(changed, after)
        flips = np.unpackbits((before ^ after).view(np.uint8)).reshape(count, 32).mean(axis=0)
        assert np.abs(flips - 0.5).max() < 3.5 / count**0.5, (column, bit)


def test_normal_has_the_right_shape_and_tails():
    x = draw(ut.random.normal, count=4 * COUNT)
    assert_even((stats.norm.cdf(x) * 4096).astype(int), 4096)
    assert stats.binomtest(int((abs(x) > 4).sum()), len(x), 2 * stats.norm.sf(4)).pvalue > UNLIKELY
    assert_independent(*stats.norm.cdf(x.reshape(-1, 2).T))


@pytest.mark.parametrize(
    ("low", "high"), [(0, 6), (-5, 1), (0, 3 * 2**31), (-(2**63), 2**62), (2**63 - 7, 2**63 - 1)]
)
def test_randint_is_even_over_any_range(low, high):
    out = np.empty(COUNT, np.int64)
    fill_integers(low, high, out)
    assert low <= out.min() and out.max() < high
    offsets = (out - low).view(np.uint64)
    assert_even((offsets // ((high - low) // 6)).astype(int), 6)
    assert_even((offsets % 6).astype(int), 6)


@pytest.mark.parametrize("f", [ut.random.uniform, ut.random.normal, ut.random.bits])
def test_every_backend_and_plain_python_give_the_same_bits(f):
    expected = draw(f, 5, 2**16)
    for options in ({"threads": 1}, {"threads": 3}):
        with ut.config(**options):
            assert (draw(f, 5, 2**16) == expected).all()
    with ut.config(backend="python"):
        assert (draw(f, 5, 500) == expected[:500]).all()
    assert [f(np.int16(5), k) for k in (0, np.uint8(1), np.int32(2))] == list(expected[:3])


def test_numbers_are_weak():
    @ut.func
    def jitter(x):
        return x + ut.random.normal(0, 1) * ut.random.uniform(0, 2) + ut.random.randint(0, 0, 9, 3)

    assert jitter(np.float32(1)).dtype == np.float32


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"the seed of ut\.random must be an integer"):
        ut.random.uniform(0.5, 1)
    with pytest.raises(TypeError, match=r"a counter of ut\.random must be an integer"):
        ut.random.normal(0, 1.0)
    with pytest.raises(ValueError, match="low < high, not 4 and 4"):
        ut.random.randint(0, 4, 4, 1)
    with pytest.raises(OverflowError, match="too high"):
        ut.random.randint(0, 0, np.uint64(2**63 + 1), 1)


def test_a_vector_of_counters_gives_a_vector():
    for f in (ut.random.uniform, ut.random.normal):
        assert list(f(1, 2, ut.vec(0, 1, 2))) == [f(1, 2, k) for k in range(3)]


def in_dtype(f, dtype):
    return ut.func(lambda seed, i: f(seed, i, dtype=dtype))


def test_released_streams_are_unchanged():
    assert [float(f(7, 11)) for f in (ut.random.uniform, ut.random.normal)] == [
        0.60943603515625,
        -0.24788235127925873,
    ]


def test_uniform_float64_has_53_even_bits_and_refines_the_default():
    u = draw(in_dtype(ut.random.uniform, ut.f64))
    assert len(np.unique(u)) == len(u) and u.min() >= 0 and u.max() < 1
    assert np.array_equal(np.floor(u * 2**24) / 2**24, draw(ut.random.uniform))
    whole = (u * 2**53).astype(np.int64)
    for shift in (0, 14, 28):
        assert_even(whole >> shift & 0x3FFF, 2**14)
    assert_independent(u, (whole & 0xFFFF) / 2**16)


def test_normal_float64_has_the_low_bits_too():
    z = draw(in_dtype(ut.random.normal, np.float64))
    assert len(np.unique(z)) == len(z)
    assert stats.kstest(z, "norm").pvalue > UNLIKELY
    np.testing.assert_allclose(z, draw(ut.random.normal), atol=1e-4)
    assert_even(z.view(np.int64) >> 4 & 0x3FFF, 2**14)


@pytest.mark.parametrize("f", [ut.random.uniform, ut.random.normal])
def test_float64_is_the_same_on_every_backend(f):
    wanted = draw(in_dtype(f, ut.f64), count=50)
    assert f(0, 7, dtype=ut.f64) == wanted[7]
    for backend in ("python", "cuda-sim"):
        with ut.config(backend=backend):
            assert np.array_equal(draw(in_dtype(f, ut.f64), count=50), wanted)


@pytest.mark.parametrize("dtype", [ut.f16, ut.bf16, ut.f32, ut.f64], ids=repr)
def test_a_dtype_is_kept_and_uniform_stays_below_one(dtype):
    assert draw(in_dtype(ut.random.uniform, dtype), count=2**16).max() < 1
    for f in (ut.random.uniform, ut.random.normal):
        assert f(1, ut.vec(2, 3), dtype=dtype).dtype == dtype.dtype


def test_an_integer_dtype_is_refused():
    with pytest.raises(TypeError, match="must be a float type"):
        ut.random.uniform(1, 2, dtype=ut.i32)
