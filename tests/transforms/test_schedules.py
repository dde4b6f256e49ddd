"""The schedules, played out on numbers, against the optimum and Griewank's binomial cost."""

import functools
import itertools
import math

import pytest

from undertow.transforms.checkpoint import schedules


def evaluations(length, slots):
    """How many steps are run again to reverse `length`. Fails if memory is ever exceeded."""
    total, stack, stop = 0, [0], length
    while stack:
        start = stack[-1]
        cuts = [start + c for c in schedules.offline(stop - start, slots - len(stack) + 1)]
        assert cuts == sorted(set(cuts))
        stack += cuts[:-1]
        taped_from = cuts[-1] if cuts else start
        assert 0 < stop - taped_from <= slots - len(stack) + 1
        total, stop = total + stop - start, taped_from
        if stop == stack[-1]:
            stack.pop()
    return total


@functools.cache
def optimum(length, slots):
    if length <= slots:
        return length
    splits = range(1, length) if slots > 1 else ()
    with_checkpoint = (m + optimum(m, slots) + optimum(length - m, slots - 1) for m in splits)
    return min([length + optimum(length - slots, slots), *with_checkpoint])


def binomial(length, slots):
    """Revolve's fewest advances (Griewank and Walther, 2000), and one to tape each step."""
    r = next(r for r in itertools.count() if math.comb(slots + r, r) >= length)
    return r * length - math.comb(slots + r, slots + 1) + length


@pytest.mark.parametrize("slots", [1, 2, 3, 5, 8, 20])
def test_offline_is_within_five_percent_of_the_optimum(slots):
    for length in range(1, 121):
        assert optimum(length, slots) <= evaluations(length, slots) <= 1.05 * optimum(length, slots)


@pytest.mark.parametrize(("length", "slots"), [(500, 4), (4000, 32), (20000, 12), (20000, 200)])
def test_offline_is_no_worse_than_binomial(length, slots):
    assert evaluations(length, slots) <= binomial(length, slots)


@pytest.mark.parametrize(
    ("length", "slots"), [(40, 32), (100, 8), (2000, 8), (2000, 32), (9000, 99)]
)
def test_online_is_no_worse_than_binomial_with_the_length_known(length, slots):
    held = [0]
    for action in schedules.online([0], slots):
        if isinstance(action, schedules.Drop):
            del held[action.index_]
        elif action.position >= length:
            break
        else:
            held.append(action.position)
        assert len(held) <= slots
    stretches = enumerate(itertools.pairwise([*held, length]))
    total = length + sum(evaluations(b - a, slots - k - 1) for k, (a, b) in stretches)
    assert total <= 1.02 * binomial(length, slots - 1)
