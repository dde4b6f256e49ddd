"""Branches, loops and jumps mean what they do in Python."""

import numpy as np
import pytest

import undertow as ut
from tests.frontend.cases import K, M, X, agrees

SIZES = [(X, n) for n in (0, 1, 2, 5)]


@agrees(*[(a, b, c) for a in (-3, 0, 7) for b in (-4, 0, 7) for c in (-3, -1, 1, 2)])
def test_ranges(start, stop, step):
    count, last, back = 0, 99, 0
    for k in range(start, stop, step):
        count += 1
        last = k
    for k in reversed(range(start, stop, step)):
        back = back * 3 + k
    return count, last, back, len(range(start, stop, step))


@agrees(*SIZES)
def test_range_is_evaluated_once(x, n):
    total = 0
    for i in range(n):
        n += 1
        i *= 2
        total += i
    return total, n


@agrees(*SIZES)
def test_loop_variable_outlives_the_loop(x, n):
    i = -1
    for i in range(n):
        if x[i] > 2:
            break
    return i


@agrees(*SIZES)
def test_inner_loop_reuses_the_variable(x, n):
    total = 0
    for i in range(n):
        for i in range(i + 1, 3):  # noqa: B020
            total += i
        total += 10 * i
    return total


@agrees(*SIZES)
def test_value_from_the_iteration_before(x, n):
    a, b, c = 0.0, 1.0, 2.0
    for i in range(n):
        a, b, c = b, c, a + x[i]
    return a, b, c


@agrees(*SIZES)
def test_continue_skips_an_assignment(x, n):
    last, total = -9.0, 0.0
    for i in range(n):
        if x[i] < 0:
            continue
        last = x[i]
        total += last
    return last, total


@agrees((X, 3), (X, 7))
def test_first_assigned_in_a_loop(x, n):
    for i in range(n):
        if x[i] < 0:
            found = x[i]
    return found


@agrees((X, 1), (X, 7))
def test_carried_from_the_first_iteration(x, n):
    total, previous = 0.0, 0.0
    for i in range(n):
        if i > 0:
            total += previous * x[i]
        previous = x[i]
    return total


@agrees((M, 0.9), (M, -0.95), (M, 5.0))
def test_return_from_nested_loops(m, limit):
    for i in range(m.shape[0]):
        j = 0
        while j < m.shape[1]:
            if abs(m[i, j] - limit) < 0.08:
                return i, j
            m[i, j] = 0.0
            j += 1
    return -1, -1


@agrees((K,))
def test_while_true_with_every_jump(k):
    i, total = -1, 0
    while True:
        i += 1
        if k[i] < 0:
            continue
        if k[i] == 1:
            break
        if k[i] > 100:
            return -1
        total += k[i]
    return total


@agrees((27,), (1,))
def test_while_true_left_only_by_return(n):
    steps = 0
    while True:
        if n == 1:
            return steps
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1


@agrees((X,), (X[:0],))
def test_condition_guards_the_index(x):
    i = 0
    while i < len(x) and x[i] < 100:
        i += 1
    return i, i == len(x) or x[i] > 0, x[i] if i < len(x) else -1.0


@agrees((9.0,), (0.1,))
def test_assignment_expression_in_a_condition(x):
    total = 0.0
    while (half := x / 2) > 0.3:
        total += half
        x = half
    if (twice := 2 * total) > 1 and (more := twice + 1) > 2:
        total += more
    return total, half, twice


@agrees(*[(a, b) for a in (0.0, 2.0) for b in (0.0, -3.0)])
def test_and_or_give_an_operand(a, b):
    return a or b, a and b, (a and b) or 7.0, not a, a > 1 and b, a > 1 or b


@ut.func
def tick(counter, value):
    counter[0] += 1
    return value


@agrees(*[(np.zeros(1, int), a) for a in (-1, 1, 5)])
def test_chained_comparison_evaluates_once(counter, a):
    return 0 < tick(counter, a) < tick(counter, 3) != 4


@agrees((K,))
def test_targets_are_assigned_left_to_right(k):
    i = 0
    i, k[i] = 2, 50
    k[i], i = 60, 3
    j = k[j] = 5
    k[k[5]], k[5] = 1, 2
    k[0], k[1] = k[1], k[0]
    return i, j


@agrees((K, np.zeros(1, int)))
def test_index_of_an_update_is_evaluated_once(k, counter):
    k[tick(counter, 1)] += 5
    k[counter[0]] = tick(counter, 9)


@agrees((X, K))
def test_iteration_over_arrays(x, k):
    total = 0.0
    for i, (a, b) in enumerate(zip(x, k, strict=True), 1):
        total += i * a * b
    for a in reversed(x):
        total = 0.5 * total + a
    return total


@agrees((X,))
def test_iteration_sees_writes_ahead(x):
    for i, a in enumerate(x):
        if i + 1 < len(x):
            x[i + 1] += a


@agrees((M,))
def test_iteration_over_rows(m):
    for row in m:
        row[0] = row[-1] + len(row)


@agrees((X, 0), (X, 2), (X, 3))
def test_jumps_in_a_loop_over_a_tuple(x, n):
    total = 0.0
    for di, w in ((-1, 0.25), (0, 0.5), (1, 0.25), (2, 9.0)):
        if n + di < 0:
            continue
        if x[n + di] == 0:
            break
        total += w * x[n + di]
    return total, di


@agrees((X, 0), (X, 4))
def test_inner_loop_else(x, n):
    total = 0
    for limit in range(5):
        for i in range(n):
            if x[i] > limit:
                break
        else:
            total += 10 + limit
            if limit == 3:
                break
            continue
        total += 1
    while n > 0:
        n -= 3
    else:
        total += 100
    for k in range(len(x)):
        total += k
    else:
        total *= k
    return total


@agrees((X, K, 0), (X, K, 7))
def test_reductions_of_generators(x, k, n):
    return (
        sum(x[i] * k[i] for i in range(n)),
        sum((x[i] * j for i in range(n) if x[i] > 0 for j in range(i)), 1.0),
        sum([a for a in x if a < 0]),
        max(k[i] - 10 for i in range(n + 1) if i < 7),
        min(x * x + 1 for x in x),
        any(x[i] > 2 for i in range(n)),
        all(x[i] > 0 for i in range(100)),
    )


@agrees((X, K))
def test_reductions_of_arrays(x, k):
    return sum(x), max(x), min(k), any(k), all(k), x.sum(), x.max(), np.mean(k)


@agrees((2.0,))
def test_comprehensions_and_stars(a):
    i = 7
    powers = [a**i for i in range(4) if i != 2]
    first, *middle, last = (*powers, i)
    return first, sum(middle), last, len(middle), powers[::-1][0], 8.0 in powers


@agrees((X, 2), (X, -1))
def test_closures_see_later_assignments(x, n):
    scale = 1.0

    def scaled(i, shift=scale):
        return x[i] * scale + shift

    total = scaled(0)
    for i in range(n):
        scale += 1.0
        total += scaled(i)
    return total + (lambda *terms: sum(terms))(scale, 1)


@agrees((X,))
def test_closure_changes_a_vector(x):
    v = ut.vec(0.0, 0.0)

    def add(a):
        v[0] += a

    for a in x:
        add(a)
    return v


@agrees((X,))
def test_first_assigned_in_nested_loops(x):
    for j in range(len(x)):
        for i in range(len(x)):
            if x[i] > 2 * j:
                found = ut.vec(x[i], j)
    for i in range(len(x)):
        if x[i] > 0:
            last = x[i]
        x[i] = last
    return found


@agrees((M,))
def test_parallel_loops_with_ranges(m):
    for i, j in ut.parallel(range(3, 0, -2), m.shape[1]):
        if j == 1:
            continue
        m[i, j] += i - j
    for index in ut.parallel(*m.shape):
        m[index] *= 2
    for i in ut.parallel(-3):
        m[i, 0] = 0


@agrees((X, K), (X[:0], K[:0]))
def test_parallel_reductions(x, k):
    total, product, low, high, count, v = 1.0, 2, 1.0, -9, 0, ut.vec(0.0, 0.0)
    for i in ut.parallel(len(x)):
        total -= x[i]
        product *= k[i] + 10
        low = min(x[i], low)
        high = max(high, k[i])
        count += x[i] > 0
        v += ut.vec(x[i], 1.0)
        for j in ut.parallel(i):
            total += j
    return total, product, low, high, count, v


@agrees((M,))
def test_private_variable_reduced_by_an_inner_loop(m):
    for step in range(2):
        for i in ut.parallel(m.shape[0]):
            total = 0.0
            for j in ut.parallel(m.shape[1]):
                total += m[i, j]
            m[i, step] = total


@agrees((X,))
def test_name_reused_after_a_parallel_loop(x):
    for i in ut.parallel(len(x)):
        t = x[i] * 2
        x[i] = t
    t = 0.0
    for i in ut.parallel(len(x)):
        t += x[i]
    for i in range(2):
        t += i
    return t, i


@agrees((K, np.zeros(3, np.int32), np.full(2, 1.5)))
def test_atomics(k, counts, extremes):
    slots = 0
    for i in ut.parallel(len(k)):
        slots += ut.atomic_add(counts, k[i] % 3, 1)
        ut.atomic_min(extremes, 0, k[i])
        ut.atomic_max(extremes, (1,), k[i])
    return slots


@pytest.mark.parametrize("needs_constant", [False, True])
def test_a_large_nest_is_unrolled_whole_only_if_it_must_be(needs_constant):
    @ut.func
    def twice(k: ut.Const[int]):
        return 2 * k

    def spread(x, grid):
        w = np.array([x[0], x[1], x[2], x[0] * x[1]])
        for i in range(4):
            for j in range(4):
                for k in range(4):
                    share = w[i] * w[j] * w[k] + w[i] * w[i] - w[j] * w[k]
                    grid[i, j, k] += share * (twice(i) if needs_constant else 2 * i)

    x, (found, expected) = np.array([0.5, 1.5, 2.0]), np.zeros((2, 4, 4, 4))
    ut.kernel(spread)(x, found)
    spread(x, expected)
    np.testing.assert_allclose(found, expected)
    assert ("for " in ut.kernel(spread).inspect(x, found, stage="ir")) != needs_constant


@pytest.mark.parametrize("kind", ["power", "shift", "product"])
def test_a_large_nest_keeps_the_values_of_python_integers(kind):
    def series(x):
        w = np.array([x[0], x[1], x[2], x[0] * x[1]])
        total, product = 0.0, 1 if kind == "product" else 1.0
        for i in range(4):
            for j in range(4):
                for k in range(4):
                    product *= 3
                    power = 2**-i + 10 ** (9 * i) if kind == "power" else 0
                    shifted = 1 << 30 * i if kind == "shift" else 0
                    total += w[i] * w[j] * w[k] * (power + shifted + product * 1e-9)
        return total

    x = np.array([0.5, 1.5, 2.0])
    np.testing.assert_allclose(ut.kernel(series)(x), series(x))


@agrees(*SIZES)
def test_match(x, n):
    total = 0.0
    for k in range(n + 2):
        match k * 2 - n:
            case 0 | -1:
                continue
            case 3 | 4 as odd if n + odd < 5:
                break
            case gap if gap < 0:
                total += gap * x[0]
            case _:
                match k % 2, "mean", None:
                    case 1, "sum" | "mean", None:
                        return total * x[1]
                    case _, "max", _:
                        total = 0.0
                total += x[1] ** 2
    return total


def test_a_match_that_takes_its_subject_apart():
    def f(x):
        match x.shape:
            case (n,):
                return n

    with pytest.raises(ut.CompileError, match="cannot take its subject apart"):
        ut.kernel(f)(X)
