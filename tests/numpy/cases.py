"""Expressions of NumPy's, each with the arguments that it names."""

import cmath
import math

import numpy as np
import scipy.fft
import scipy.integrate
import scipy.linalg
import scipy.ndimage
import scipy.signal
import scipy.spatial
import scipy.special
import scipy.stats

import undertow as ut

_rng = np.random.default_rng(0)
_root = _rng.normal(size=(5, 5))

ARGUMENTS = {
    "x": _rng.uniform(0.1, 0.9, 7),
    "y": _rng.normal(size=7),
    "v": _rng.normal(size=5),
    "a": _rng.normal(size=(5, 7)),
    "b": _rng.normal(size=(7, 6)),
    "t": _rng.normal(size=(6, 5, 7)),
    "s": _root @ _root.T + 5 * np.eye(5) + 0.1 * _rng.normal(size=(5, 5)),
    "big": _rng.normal(size=(2, 14, 14)),
    "stack": _rng.normal(size=(2, 3, 3)) + 3 * np.eye(3),
    "i": np.array([3, 0, 6, 3, 1, 1, 5], np.int32),
    "n": 6,
    "c": 0.7,
}
sp, normal, ndimage = scipy.special, scipy.stats.norm, scipy.ndimage
P, signal, simpson = np.polynomial, scipy.signal, scipy.integrate.simpson
distance, windows = scipy.spatial.distance, np.lib.stride_tricks.sliding_window_view

CREATION = [
    lambda n, c: (
        np.arange(n),
        np.arange(1, n, 2),
        np.arange(c, 3, 0.3)[-1],
        np.arange(n, 0, -2, float),
    ),
    lambda n, c: (np.linspace(c, 2, n), np.linspace(0, c, n, False), np.linspace(c, 2, 1)),
    lambda n, c: (*np.linspace(c, 2, n, retstep=True), np.linspace(-9, 2, n, dtype=int)),
    lambda n: (np.eye(n), np.eye(n, 3, -1, int), np.identity(n), np.ndarray((n, 2)).shape[1]),
    lambda a, v: (
        np.diag(a),
        np.diag(a, 3),
        a.T[::-1].diagonal(-1) * 2,
        np.diag(v, -1),
        np.tril(a, 1),
        np.triu(a),
        np.tril(v),
    ),
    lambda x, v: (*np.meshgrid(x, v), *np.meshgrid(x, v, x, indexing="ij"), np.copy(x)),
    lambda n: (np.mgrid[0:n, 1:7:2], np.mgrid[:n:0.5]),
    lambda n, c: (np.logspace(c, 2, n), np.indices((n, 2)), np.fromfunction(np.add, (n, 3))),
    lambda n: (np.tri(n, 3, -1), *np.tril_indices(n), *np.triu_indices(n, 1), *np.diag_indices(n)),
    lambda n: (np.hanning(n), np.hamming(n - 5), np.blackman(n + 1)),
    lambda v, n: (np.linspace(v, 2, n), *np.ogrid[:n, 0:1:3j], np.fromiter(v**2, "f8", 3)),
    lambda a, s: (*np.triu_indices_from(a, 1), *np.tril_indices_from(a), *np.diag_indices_from(s)),
    lambda n, i: (*np.polynomial.legendre.leggauss(n), np.ones(2, np.result_type(i, "u1", 1))),
]
ELEMENTWISE = [
    lambda x, y: (np.less(x, y), np.less_equal(x, y), np.greater(x, y), np.greater_equal(x, y)),
    lambda i: (np.equal(i, 3), np.not_equal(i, 3), np.bitwise_and(i, 3), np.bitwise_or(i, 3)),
    lambda i: (np.bitwise_xor(i, 3), np.left_shift(i, 2), np.right_shift(i, 1), np.invert(i)),
    lambda x, y: (np.positive(y), np.conjugate(y), y.conj(), np.reciprocal(x), np.real(y)),
    lambda x, y: (np.float_power(x, y), np.signbit(y), np.fmin(x, y), np.fmax(x, y)),
    lambda x, y: (np.arcsinh(y), np.arccosh(x + 1), np.arctanh(x), np.logaddexp(x, y)),
    lambda x, y: (sp.erf(y), sp.erfc(3 * y), sp.expit(y), sp.logit(x), sp.gammaln(x)),
    lambda c: (math.asinh(c), math.acosh(c + 1), math.atanh(c), math.erfc(9 * c)),
    lambda x, y, c: (math.dist(x, y), math.isclose(c, 0.7), np.isclose(x, y, 2), np.allclose(x, y)),
    lambda y: (np.clip(y, None, 0.2), y.clip(-0.2, 0.3), np.round(y, 1), np.nan_to_num(y)),
    lambda x, y, i: (np.add(x, y, np.empty_like(x)), np.sin(y, out=x.copy()), np.heaviside(y, x)),
    lambda x, y: (np.divide(x, y, out=np.zeros(7), where=y > 0), np.log(y, x.copy(), where=y > 0)),
    lambda x, i: (np.add(i, i, dtype=float), np.add.outer(x, i), np.maximum.outer(i, x)),
    lambda a: (np.add.reduce(a), np.maximum.reduce(a, 1), np.subtract.reduce(a, keepdims=True)),
    lambda a: (np.logical_or.reduce(a > 1), np.maximum.accumulate(a, 1), np.add.accumulate(a > 0)),
    lambda x, y, i: (z := x.copy(), np.add.at(z, i, y), np.multiply.at(z, i, 2))[:1],
    lambda x, y, i: (
        *np.divmod(y, x),
        *np.modf(9 * y),
        *np.frexp(y),
        np.ldexp(x, i),
        np.sinc(x / 9),
    ),
    lambda x, y: (np.logaddexp2(x, y), sp.gamma(4 * y), np.select([y > 1, y > 0], [x, y], 2)),
    lambda x, y: (z := x.copy(), np.array_equal(x, y[1:]), np.array_equal(x, x), np.copyto(z, y))[
        :3
    ],
    lambda x, y: (sp.digamma(y), sp.erfinv(x - 0.2), sp.erfcinv(x), sp.betaln(x, 200 * x[::-1])),
    lambda x, y: (sp.xlog1py(y, x), sp.entr(x), sp.rel_entr(x, x[::-1])),
    lambda x, y, a: (sp.ndtr(y), sp.log_expit(y), sp.xlogy(y, x), sp.log_softmax(a, 1)),
    lambda x, y: (normal.pdf(y, 1, x), normal.logpdf(y, scale=x), normal.cdf(y), normal.sf(y, x)),
]
SHAPES = [
    lambda t: (np.swapaxes(t, 0, -1), np.moveaxis(t, 0, -1), np.expand_dims(t, (0, 2))),
    lambda t: (np.flip(t), np.flip(t, 1), np.flipud(t), np.fliplr(t), np.shape(t)[1], np.ravel(t)),
    lambda a, c: (np.squeeze(a[None]), a[:, :1].squeeze(1), np.atleast_2d(c), np.atleast_1d(a)),
    lambda a, b, i: (np.concatenate((a, b.T)), np.concatenate(([0.5], i, a), None), np.ndim(a)),
    lambda x, y: (np.stack((x, y), 1), np.hstack([x, y]), np.vstack((x, y)), np.append(x, 1)),
    lambda x, b: (np.column_stack((x, b)), *np.split(b, 2, axis=1), *np.split(x, [2, 3])),
    lambda a, n: (np.roll(a, n), np.roll(a, -n, 0), np.roll(a, (1, 2), (0, 1)), a[0, :1].item()),
    lambda a, i: (np.repeat(a, 2, 1), a.repeat(2), np.tile(a, (2, 1, 2)), np.take(a, -i, 1)),
    lambda x, a, i: (np.repeat(x, i), np.repeat(a, i, 1), a.repeat([2], 0), np.bincount(i, x)),
    lambda a, c: (np.pad(a, 1), np.pad(a, ((1, 0), (2, 3)), constant_values=(c, 2))),
    lambda v: [np.pad(v, (2, 11), mode) for mode in ("edge", "wrap", "reflect", "symmetric")],
    lambda a: (np.diff(a), np.diff(a, 2, 0), np.diff(a > 0)),
    lambda a, v, c: (z := a.copy(), np.fill_diagonal(z, v), z[1].fill(c))[:1],
    lambda x, y: (np.array([x, y]), np.array([[x, y], [y, x]], float)),
    lambda a, x, i: (np.dstack((x, x)), np.take_along_axis(a, i[None] - 3, 1), np.atleast_3d(a)),
    lambda a, i, v: (np.delete(a, -2, 0), np.delete(a, i, 1), np.insert(a, -1, v, 1)),
    lambda a, s, x: (np.block([[a, s], [x, s[0]]]), np.diff(a, 1, 0, 2, a), np.rot90(a, -1)),
    lambda a, b: (*np.array_split(a, 3), *np.hsplit(b, 2), *np.vsplit(a, [1]), a.ravel("F")),
    lambda a, x: (windows(a, (2, 3)), *np.broadcast_arrays(a, x), a.reshape(7, 5, order="F")),
    lambda x, v, a: (scipy.linalg.toeplitz(x, v), scipy.linalg.block_diag(a, x, 1)),
    lambda y: (np.piecewise(y, [y < -0.5, y > 0.5], [np.sin, 2, np.exp]), np.unwrap(9 * y)),
    lambda a, i, x: (z := a.copy(), np.put_along_axis(z, i[None] - 3, x, 0))[:1],
]
REDUCTIONS = [
    lambda t: (np.sum(t), t.sum(1), np.sum(t, (0, -1), keepdims=True), t.sum(keepdims=True)),
    lambda a, i: (np.prod(a, 0), i.sum(), i.sum(dtype=np.int8), (a > 0).sum(1), i.mean()),
    lambda t: (np.min(t, 1), np.max(t), t.max(axis=-1, keepdims=True), np.ptp(t, 0)),
    lambda a: (np.any(a > 1, 0), (a > -1).all(1), np.all(a), np.count_nonzero(a > 0, 1)),
    lambda t: (np.mean(t, 0), np.var(t, (1, 2)), t.std(), np.std(t, 1, ddof=1, keepdims=True)),
    lambda a, x: (np.average(a, 1, x), np.average(a), np.cov(a), np.cov(x), np.cov(x, a)),
    lambda a: (np.argmin(a), a.argmax(0), np.argmax(a, keepdims=True), np.cov(a, rowvar=False)),
    lambda a, i: (np.cumsum(a), a.cumsum(0), np.cumprod(a, 1), np.cumsum(i)),
    lambda a, x: (sp.logsumexp(a), sp.logsumexp(a, 0), sp.softmax(a, 1), a.sum(0, out=x.copy())),
    lambda x, n: (x[n - 1 : n + 2].sum(), np.max(x[n - 3 : n]), x[:0].sum()),
    lambda a, x: (a.sum(1, where=x > 0.5), np.prod(a, where=a > 1, initial=2), a.any(where=a < 0)),
    lambda a, i: (a.max(0, where=a < 0, initial=-1), i[:0].min(initial=3), np.all(a, where=a > 0)),
    lambda a, x: (a.mean(1, where=a > -1), np.std(a, where=x > 0.5), a.var(0, where=a > -1)),
    lambda a: (np.corrcoef(a), np.gradient(a, axis=1), *np.gradient(a, 0.5, edge_order=2)),
    lambda x, y, a: (np.gradient(y, x, edge_order=2), np.trapezoid(a, x), np.trapezoid(a, axis=0)),
    lambda x, y, v: (np.polyval(v, x), np.polyfit(x, y, 2), np.vander(x, 3, True)),
    lambda a, x: (scipy.integrate.cumulative_trapezoid(a, x, initial=0), distance.pdist(a)),
    lambda a, b: (
        distance.cdist(a, b.T),
        distance.cdist(a, a),
        distance.cdist(a, b.T, "cityblock"),
    ),
    lambda a, b: [signal.convolve2d(a, b[:2, :3], m, "symm") for m in ("full", "same")],
    lambda a, b: (ndimage.convolve(a, b[:2, :3]), ndimage.correlate(a, b[:2, :3], mode="wrap")),
    lambda a, c: (ndimage.gaussian_filter(a, (c, 0)), ndimage.laplace(a, mode="constant", cval=1)),
    lambda a: (np.nanprod(np.where(a > 1, np.nan, a), 0), np.ediff1d(a)),
    lambda y: [f(np.where(abs(y) > 0.5, y * np.inf, y)) for f in (np.isposinf, np.isneginf)],
]
MODES = "full", "same", "valid"
SIGNALS = [
    lambda a, b: [signal.convolve(a, b[:2, :3], mode) for mode in MODES],
    lambda x, v: [signal.correlate(x, v[:4], mode) for mode in MODES],
    lambda x, v: [signal.convolve(v, x, "same", method) for method in ("direct", "fft")],
    lambda a, b: [signal.fftconvolve(a, b[:2, :3], mode) for mode in MODES],
    lambda a, b: [signal.correlate2d(a, b[:2, :3], mode, "wrap") for mode in MODES],
    lambda a, x, v: (signal.lfilter(v, x[:3] + 1, a), signal.lfilter(v[:2], x[:1], a, 0)),
    lambda t: (ndimage.sobel(t, 1), ndimage.uniform_filter(t, (2, 1, 3), mode="nearest")),
    lambda a, v: (ndimage.convolve1d(a, v[:4], 0), ndimage.correlate1d(a, v[:2], mode="mirror")),
    lambda a, c: (ndimage.gaussian_filter1d(a, c, 0), ndimage.uniform_filter1d(a, 4)),
    lambda a, x, c: (simpson(a, np.cumsum(x)), simpson(a[1:], dx=c, axis=0), simpson(x[:2])),
    lambda a, x: (
        simpson(a[:, 1:], np.cumsum(a[:, 1:] ** 2 + 1, 1)),
        simpson(x[:1]),
        simpson(a, x[None]),
    ),
    lambda x, n: (np.float64(simpson(x[1:], dx=n * 10**9)), simpson(x, dx=n * 1e-30)),
    lambda a: (ndimage.maximum_filter(a, 3), ndimage.minimum_filter(a, (2, 4), mode="constant")),
    lambda a: (ndimage.median_filter(a, 3, mode="wrap"), ndimage.median_filter(a, (1, 4))),
]
OTHERS = [
    lambda v, a: (P.chebyshev.chebval(a, v), P.legendre.legval(a, v), P.polynomial.polyval(a, v)),
    lambda v, i: (np.polyder(v), np.polyder(i, 2), np.polyder(v[:2], 3), np.diagflat(v, 1)),
    lambda a, y: (np.resize(y, (3, 4)), np.compress(y > 0, a, 1), np.extract(a > 0, a)),
    lambda a, i, y: (np.choose(i % 5, a), np.choose(i % 2, [y, 2 * a]), np.lexsort((y, i))),
    lambda x, c, n: (sp.ndtri(x), normal.ppf(x, 1, c), np.geomspace(c, 30, n)),
    lambda a: (distance.squareform(a[0, :6]), distance.squareform(distance.cdist(a, a))),
    lambda a, v: (scipy.linalg.pinv(a), scipy.linalg.circulant(v), np.linalg.matrix_rank(a.T @ a)),
    lambda s, a: (scipy.linalg.eigvalsh(a[:, :5], s), scipy.linalg.eigh(a[:, 2:], s)[1] ** 2),
]
ORDER = [
    lambda a, i: (np.sort(a), np.sort(a, 0), np.sort(a, None), np.argsort(i, kind="stable")),
    lambda a, b: (z := a.copy(), np.median(a), np.median(b, 1), z.sort(0))[:3],
    lambda i, x: (np.searchsorted(np.sort(i), i), np.searchsorted(np.sort(i), i, "right")),
    lambda x, y, a: (np.interp(a, np.sort(x), y), np.interp(a, np.sort(x), y, -1, 2)),
    lambda a, i, x: (np.flatnonzero(a > 0).sum(), np.nonzero(a > 0)[1].sum(), np.bincount(i, x)[3]),
    lambda x, y: (*np.histogram(x, 3), *np.histogram(x, 2, (0.2, 0.8), weights=y)),
    lambda x: np.histogram(x, np.array([0, 0.5, 0.6, 2]))[:1],
    lambda a: (np.where(a > 0)[0].sum(), sum(i * a[i, j] for i, j in np.ndindex(a.shape))),
    lambda a, i: (np.quantile(a, 0.3), np.percentile(a, [10, 100], 1), np.isin(i, i[:3] + 1)),
    lambda i, y: (*np.unique(i, True, True, True), np.unique(y), np.argwhere(np.outer(i, i) > 8)),
    lambda i: (
        np.digitize(i, [5, 3, 0]),
        np.digitize(i, [1, 3], True),
        *np.unravel_index(i, (2, 4)),
    ),
    lambda i, y: (
        np.setdiff1d(i, [3]),
        np.union1d(i, [2]),
        np.nanargmax(y),
        y[np.argpartition(y, 2)[2]],
    ),
    lambda i, y: (np.ravel_multi_index((i, 1), (7, 2)), *np.histogram(y, 2, (-3, 3), True)),
    lambda x, y: (*np.histogram2d(x, y, (2, 3), weights=x), *np.histogram2d(x, y, [-2, 0.5, 1])),
    lambda t: (np.median(t, (0, 2), keepdims=True), np.percentile(t, [20, 70], (-1, 1))),
    lambda x, y: np.histogram2d(x, y, 3, [None, [-1, 1]], True),
]
PRODUCTS = [
    lambda a, b: (a @ b, b.T @ a.T, a @ a.T, a.T @ a, a[1:, ::2] @ b[::2]),
    lambda a, x, v, i: (a @ x, v @ a, x @ x, i @ i, np.dot(a, i), x.dot(2)),
    lambda t, b, x, v: (t @ b, t @ x, v @ t, t @ t.swapaxes(1, 2), np.matmul(b.T, t[0].T)),
    lambda big, i: (big @ big, np.outer(i, i) @ np.outer(i, i)),
    lambda a, t, x: (np.vdot(a, a), np.inner(a, a), np.outer(a, x), np.dot(a.T, t)),
    lambda a, t: (np.trace(a), a.trace(1), np.tensordot(t, a), np.tensordot(a, t, (0, 1))),
    lambda a, b, s: (np.einsum("ij,jk", a, b), np.einsum("ii", s), np.einsum("ii->i", s)),
    lambda t, x, v: (np.einsum("...j,j->...", t, x), np.einsum("i,nij,j", v, t, x)),
    lambda t, a, b: (np.einsum("nij,nkj->nki", t, t), np.einsum("ij,nkj,jm->kim", a, t, b)),
    lambda t, a, s: (np.einsum("ni,nj,nk->ijk", a, a, s), np.einsum("nij,ij->ni", t, a[:1])),
    lambda t, s, stack: (np.einsum("ii,ik,nkj->jn", s, s, t), stack @ stack[0], s[:, :3] @ stack),
    lambda a: (np.cross(a[:, :3], a[:, 4:]),),
    lambda x, v: [np.convolve(v[:4], x, mode) for mode in ("full", "same", "valid")],
    lambda t, x, y: (np.trace(t, 1, 2, 0), np.mean((x, y), axis=0), np.ascontiguousarray(t.T)),
    lambda x, v: (
        np.correlate(x, v),
        np.correlate(v[:4], x, "same"),
        np.correlate(x, v[:4], "same"),
    ),
    lambda a, x, s, n: (np.vecdot(a, x), np.kron(s, x), np.linalg.matrix_power(s / 9, 1 - n)),
]
LINALG = [
    lambda s, a, v: (np.linalg.solve(s, a), np.linalg.solve(s, v)),
    lambda s: (np.linalg.inv(s), np.linalg.det(s), *np.linalg.slogdet(-s)),
    lambda s: (np.linalg.cholesky(s), np.linalg.cholesky(s, upper=True)),
    lambda s: (np.linalg.eigvalsh(s), np.linalg.eigh(s).eigenvectors ** 2),
    lambda s, v: (scipy.linalg.solve_triangular(s, v, "T"), scipy.linalg.cho_solve((s, True), v)),
    lambda a: (np.linalg.norm(a), np.linalg.norm(a, axis=0), np.linalg.norm(a, 1, 1, True)),
    lambda y: (np.linalg.norm(y, np.inf), np.linalg.norm(y, 3), np.linalg.norm(y, 0)),
    lambda a: (ut.norm(a, 0), ut.normalize(a, axis=1), np.linalg.svd(a, compute_uv=False)),
    lambda a: [x * x for x in np.linalg.svd(a, full_matrices=False)],
    lambda b: [x * x for x in np.linalg.svd(b, full_matrices=False)],
    lambda b: np.linalg.qr(b),
    lambda a, b: (*np.linalg.qr(a), *np.linalg.qr(b[:, :5], "complete"), np.linalg.qr(a, "r")),
    lambda b: [x * x for x in (*np.linalg.svd(b), np.linalg.svd(b.T).Vh)],
    lambda stack: (np.linalg.inv(stack), np.linalg.det(stack), np.linalg.solve(stack, stack[0, 0])),
    lambda t, s: (np.linalg.solve(s, t), *np.linalg.slogdet(t[..., 2:]), np.linalg.svdvals(t[:2])),
    lambda stack: (np.linalg.cholesky(stack), np.linalg.eigvalsh(stack, "U"), *np.linalg.qr(stack)),
    lambda b, x: np.linalg.lstsq(b, x),
    lambda a, s: (*np.linalg.lstsq(a, s, rcond=None), np.linalg.pinv(a[:, :2] @ a[:2], 1e-6)),
    lambda a: [np.linalg.norm(a, order) for order in (1, -np.inf, 2, "nuc")],
    lambda s, v: (scipy.linalg.cho_solve(scipy.linalg.cho_factor(s), v), scipy.linalg.cholesky(s)),
    lambda a, b: [scipy.linalg.solve_banded((1, k), a[: k + 2], b[:, :2]) for k in (1, 2)],
    lambda stack, a, x: (scipy.linalg.expm(stack[0] - 3), np.linalg.multi_dot([a.T, a, x])),
    lambda s, v: (scipy.linalg.solve(s, v, assume_a="pos"), scipy.linalg.det(s), np.linalg.cond(s)),
    lambda a: scipy.linalg.lu_factor(a[:, :5]),
    lambda a, v: (
        scipy.linalg.lu_solve(factors := scipy.linalg.lu_factor(a[:, 2:]), v),
        scipy.linalg.lu_solve(factors, a, 2),
    ),
]
fft, dct, dst = np.fft, scipy.fft.dct, scipy.fft.dst
FOURIER = [
    lambda a: (fft.fft(a), fft.ifft(a, 4, 0), fft.fft(a, 9, norm="ortho"), fft.irfft(a)),
    lambda t: (fft.fft2(t), fft.ifft2(t, (4, 8)), fft.ifftn(t, None, (2, 0), "forward")),
    lambda t, n: (
        fft.irfft(t, n + 1, 1),
        fft.irfft2(t),
        fft.irfftn(t, (4, 6), (2, 0)),
        fft.fftn(t),
    ),
    lambda b: (fft.rfft(b.real), fft.rfft(b.imag, axis=0), fft.rfft2(b.real), fft.rfftn(b.real)),
    lambda n, c, a: (fft.fftfreq(n, c), fft.fftfreq(7), fft.rfftfreq(n), scipy.fft.fft(a, axis=0)),
    lambda b, i: (fft.fftshift(b), fft.ifftshift(b), fft.ifftshift(b, 0), fft.fft(i)),
    lambda a: (dct(a, 1), dct(a, axis=0), dct(a, 3, norm="forward"), scipy.fft.idctn(a, 4)),
    lambda a: (dst(a, 1), dst(a, 2), scipy.fft.idst(a), scipy.fft.dstn(a, 3, norm="ortho")),
]
# Most cases take complex numbers too. These make up for those that compare them.
COMPLEX_TOO = [
    lambda x, y: (np.arcsinh(y), np.arccosh(x + 1), np.arctanh(x), np.float_power(x, y)),
    lambda x, y: (np.round(y, 1), np.nan_to_num(y), np.isclose(x, y, 2), np.iscomplexobj(y)),
    lambda a, y: (np.prod(a, 0), a.mean(1, where=abs(a) > 0.4), np.cov(a.T), np.isrealobj(y)),
    lambda y, c: (np.interp(c, np.arange(7), y), cmath.asinh(y[0]), cmath.acosh(y[1] + 3)),
]

_GROUPS = {
    "creation": CREATION,
    "elementwise": ELEMENTWISE,
    "shapes": SHAPES,
    "reductions": REDUCTIONS,
    "signals": SIGNALS,
    "others": OTHERS,
    "order": ORDER,
    "products": PRODUCTS,
    "linalg": LINALG,
    "fourier": FOURIER,
    "complex": COMPLEX_TOO,
}
CASES = {f"{name}{k}": f for name, group in _GROUPS.items() for k, f in enumerate(group)}


def arguments_of(f, dtype=np.float64):
    def convert(x):
        if getattr(x, "dtype", None) != np.float64:
            return x
        if np.dtype(dtype).kind == "c":
            x = x + 0.3j * np.cos(np.arange(x.size) ** 2).reshape(x.shape)
        return x.astype(dtype)

    return [convert(ARGUMENTS[name]) for name in f.__code__.co_varnames[: f.__code__.co_argcount]]
