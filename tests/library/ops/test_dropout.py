import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import undertow as ut
from undertow.ops import dropout


@pytest.mark.parametrize(
    ("mode", "kept"), [("upscale_in_train", 1 / 0.7), ("DOWNSCALE_in_infer", 1)]
)
def test_the_gradient_has_the_same_mask_and_none_is_stored(mode, kept):
    ones = ut.ones(100_000)
    with ut.profile() as profile:
        y, pullback = ut.vjp(lambda x: dropout(x, 0.3, mode=mode), ones)
    assert_array_equal(np.unique(np.asarray(y)), [0, kept])
    assert abs(np.mean(np.asarray(y) == 0) - 0.3) < 0.01
    assert_array_equal(pullback(ones)[0], y)
    assert "drop_elements" in str(profile) and "100000" not in str(profile)


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("shape", [(), (3,), (2, 2)])
@pytest.mark.parametrize(
    ("p", "training", "mode", "scale"),
    [
        (0.3, False, "upscale_in_train", 1),
        (0.3, False, "downscale_in_infer", 0.7),
        (1, False, "upscale_in_train", 1),
        (1, True, "upscale_in_train", 0),
        (1, True, "downscale_in_infer", 0),
    ],
)
def test_what_needs_no_mask(shape, p, training, mode, scale):
    x = np.full(shape, 2.0)
    y, pullback = ut.vjp(lambda x: dropout(x, p, training=training, mode=mode), x)
    assert_array_equal(y, x * scale)
    assert_array_equal(pullback(x)[0], x * scale)


def test_a_seed_gives_one_mask_on_every_backend_and_layout():
    x = np.ones((7, 9), np.float32)
    first = dropout(x, seed=5)
    with ut.config(backend="python"):
        assert_array_equal(dropout(np.asfortranarray(x), seed=5 + 2**64), first)
    assert (dropout(x, seed=6) != first).any() and (dropout(x) != dropout(x)).any()
    np.random.seed(0)
    first = dropout(x)
    np.random.seed(0)
    assert_array_equal(dropout(x), first)


@pytest.mark.usefixtures("backend")
def test_the_mask_varies_along_axis_only():
    y = dropout(np.ones((6, 5, 7)), axis=[2, 0], seed=1)
    assert (y == y[:, :1]).all() and (y != y[:1]).any() and (y != y[..., :1]).any()


@pytest.mark.usefixtures("interpreted")
def test_a_dropped_infinity():
    x = np.full(20, math.inf)
    assert set(dropout(x, seed=0)) == {0, math.inf}
    assert np.isnan(dropout(x, axis=0, seed=0)).any()
    assert_array_equal(dropout(x, 1, axis=0), 0)
    assert dropout(x, 0) is x


def test_half_precision_survives_a_scale_that_it_cannot_hold():
    y = dropout(np.full(2_000_000, 2.0**-10, np.float16), 1 - 2.0**-17, seed=0)
    assert y.dtype == np.float16
    assert_allclose(np.unique(y), [0, 128])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"p": math.nan}, ValueError, "`p` must be from 0 to 1, not nan"),
        ({"p": 1.5}, ValueError, "`p` must be from 0 to 1"),
        ({"p": "0.5"}, TypeError, "`p` must be a number"),
        ({"mode": "upscale"}, ValueError, "`mode` must be one of"),
        ({"axis": -1}, ValueError, "`axis` must be from 0 to 0"),
        ({"seed": 0.5}, TypeError, "`seed` must be an integer"),
        ({"x": np.ones(2, int)}, TypeError, "needs an `x` of floats"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message):
        dropout(**{"x": np.ones(2)} | arguments)
