"""Local lists that grow by `append`."""

import numpy as np

import undertow as ut
from tests.frontend.cases import M, X, agrees, assert_same, fails


@agrees((X,))
def test_appends_that_are_counted_when_compiling(x):
    parts = same = []
    for k in range(3):
        parts.append(x[k:] * k)
    same.append(x.sum())
    return parts


@agrees((X, 1), (X, 6), (X.astype(np.float32), 5), dtypes=True)
def test_appends_in_a_loop(y, steps):
    path, times, sums, t = [y], [0], [], 0
    for _ in range(steps):
        y = np.sin(y) + path[-1]
        t += 0.5
        path.append(y)
        times.append(t)
        sums.append(y.sum())
    return np.stack(path), np.asarray(times), np.array(sums), len(path), path[1][2]


@agrees((X,), (X[:1],))
def test_appends_in_branches_and_before_a_break(x):
    found, total = [], 0.0
    for value in x:
        if value > 5:
            break
        if value > 0:
            found.append(np.array([value, 1.0]))
        elif value < -1:
            found.append(np.array([0.0, value]))
    for pair in found:
        total += pair[0] * pair[1]
    return np.array(found), total


@agrees((X, 5))
def test_appending_copies(y, steps):
    path, v = [], np.array([1.0, 2.0])
    corners = [v.copy()]
    for _ in range(steps):
        y *= 2
        v += y[0]
        path.append(y.copy())
        corners.append(v.copy())
    return np.array(path), np.array(corners)


@agrees((X,), (X[:0],))
def test_reductions_and_a_last_append(x):
    found = [0.5]
    for value in x:
        found.append(value)
    found.append(1.0)
    return np.sum(found), np.mean(found), np.diff(found), sum(found), max(found)


@fails("`queue`: it is what this loop runs over")
def test_appending_to_the_sequence_of_a_loop():
    queue = [1, 2]
    for item in queue:
        if item < 2:
            queue.append(item + 1)  # here


@fails("`path` may be the same array as `y`", X, 5)
def test_changing_an_appended_array(y, steps):
    path = []
    for _ in range(steps):
        y *= 2
        path.append(y)  # here
    return np.array(path)


@fails("`v` in place: it has been appended to `path`", 5)
def test_changing_an_appended_vector(steps):
    path, v = [], np.array([1.0, 2.0])
    for _ in range(steps):
        v *= 2  # here
        path.append(v)
    return np.array(path)


@fails("append a `.copy", 5)
def test_changing_an_appended_vector_in_the_next_iteration(steps):
    path, v = [], np.array([1.0, 2.0])
    for _ in range(steps):
        v[0] = 0  # here
        v = v + 1
        path.append(v)
    return np.array(path)


@fails("an item of the list `path` cannot be changed", X, 5)
def test_changing_an_item(y, steps):
    path = [y]
    for _ in range(steps):
        path.append(2 * y)
    path[-1][0] = 0  # here


@fails("a list cannot be changed.*`items`", [1.0])
def test_appending_to_an_argument(items):
    items.append(2.0)  # here


def test_derivatives():
    @ut.kernel
    def trajectory(y, rate, steps):
        path = [y]
        for _ in range(steps):
            path.append(path[-1] + rate * np.sin(path[-1][::-1]))
        return np.array(path)

    ut.check_grads(lambda y, rate: trajectory(y, rate, 5), (X, 0.1), order=2)


def orbit(x, m):
    path, pairs = [x], []
    while np.sum(path[-1] ** 2) > 0.5:
        path.append(0.5 * np.sin(path[-1]))
    for i in range(len(m)):
        for j in range(i):
            if m[i, 0] < m[j, 0]:
                pairs.append((m[i, 1], j * m[j, 2]))
    pairs.append([1, 2])
    return np.array(path) ** 2, np.array(pairs) * path[1][:2], path[-1]


def test_a_list_grows_without_a_bound():
    kernel = ut.kernel(orbit)
    slope = ut.grad(lambda x: sum(map(ut.sum, kernel(x, M))))
    ut.check_grads(kernel, (X[:2], M[:3]))
    right = slope(X)
    for backend in ("cpu", "cuda-sim"):
        with ut.config(backend=backend):
            assert_same(kernel(X, M), orbit(X, M), dtypes=True)
    with ut.config(backend="cpu"):
        assert np.allclose(slope(X), right)


@agrees((X, M), (X[:1], M[:1]), dtypes=True)
def test_comprehensions_of_any_length(x, m):
    table = [[a * b for b in x] for a in m[:, 0]]
    positive = [v for v in x if v > 0]
    return (
        np.array(table),
        np.stack([2 * row for row in m]),
        positive,
        np.mean(positive) + x @ list(x),
    )


@agrees((6, X), (1, X))
def test_items_are_assigned_and_widen_the_list(n, x):
    counts, bins, late = [0] * (n + 1), [0, 0], []

    def note(v):
        late.append(v)

    counts[1] = 1
    for k in range(2, n + 1):
        counts[k] = counts[k - 1] + counts[k - 2]
    for k in range(len(x)):
        bins[k % 2] += x[k]
        late.append(k)
        if k == 1:
            note(k)
    late.append(0.5)
    return counts, bins, late


@fails("`items`: it is what this loop runs over", X)
def test_a_loop_over_a_list_would_not_see_a_change(x):
    items = [1.0, 2.0]

    def change(value):
        items[1] = value  # here

    for k, (item, _) in enumerate(zip(items, items, strict=True)):
        change(item * x[k])


@fails("`first`: it may be what an earlier branch or loop gave another variable", X)
def test_a_chosen_list_would_not_see_a_change(x):
    first, second = [1.0], [2.0]
    chosen = first if x[0] > 0 else second
    first[0] = 3.0  # here
    return chosen[0]


@agrees((X, M))
def test_slices_joins_and_other_methods(x, m):
    rows, order = [], [1.0]
    for k in range(len(m)):
        rows.append(np.outer(m[k], x))
    order.extend((2.0, x[0]))
    order += [order.pop(0)]
    order.insert(-1, 7.0)
    order.reverse()
    joined = np.concatenate(rows, axis=1), np.vstack(rows), np.stack(rows[::-2], -1)
    return joined, rows[-2:][0], order


def test_each_lane_has_its_own_list():
    @ut.kernel
    def signs(x, out):
        for i in ut.parallel(len(x)):
            marks = []
            while len(marks) < 2:
                marks.append(0.5)
            if x[i] > 0:
                marks.append(1.0)
                out[i] = 1
            else:
                marks.append(-1.0)
            for j in range(i):
                marks.append(x[j])
            out[i] += sum(marks)

    for backend in ("cpu", "cuda-sim"):
        with ut.config(backend=backend):
            signs(X, out := np.zeros(7))
        assert np.allclose(out, np.where(X > 0, 3, 0) + np.cumsum(X) - X)


@agrees((X, M), (X[:2], M[:1]))
def test_a_list_makes_room_for_later_appends(x, m):
    found, late = [], [1.0] * len(x)

    def collect():
        for v in x:
            if v > 0:
                found.append(v)

    collect()
    for a in (x, m[0]):
        for v in a:
            found.append(v)
    for _ in (0, 1):
        late.append(x[0])
    while len(late) < 12:
        late.append(late[-1] + 1)
    late.extend((1.0, 2.0))
    first, second = found[:2]
    return found, late + found, np.array([late, late]), first - second


@agrees((X,), (X.astype(np.float32),), dtypes=True)
def test_items_keep_their_types(x):
    pairs, weights, flags = [], [0.5 * k for k in range(len(x))], [True] * len(x)
    for k in range(len(x)):
        pairs.append((k, x[k]))
    table, row = [[v * w for v in x] for w in x], np.zeros_like(x)
    row[:] = table[2]
    k, _ = sorted(pairs, key=lambda pair: pair[1])[0]
    joined = pairs[0] + pairs[1], np.array(table[0] + table[1]), np.array(pairs)
    return joined, x[k], (1, x[2]) in pairs, x * weights[1], flags[0] + flags[1], row


@fails("`row`: it is an item", X)
def test_changing_an_appended_list(x):
    rows, row = [], [0.0] * len(x)
    for k in range(len(x)):
        row[k] = x[k]  # here
        rows.append(row)
