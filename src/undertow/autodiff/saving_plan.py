"""Chooses what a launch saves for its reverse derivative, which need not compute that again.

The backward sweep wants some values of the forward one. Each is either saved, at the price of its
memory traffic, or computed from others, which are then wanted in turn. The cheapest choice is a
minimum cut in the graph of dependencies. Both prices are weighted by how often the code runs, for
the sizes of the launch rounded up to powers of two.

A number is saved in an array with an axis for each loop around it. A whole array can be saved as
it is after the launch, which serves the reads that nothing overwrites later. It can also be saved
between two writes, in each step of a time loop, which serves all the neighbours of a stencil.
"""

import functools
import itertools
from collections.abc import Container, Hashable, Iterator, Sequence
from math import inf, prod
from typing import Any, NamedTuple

from undertow.analysis.dependence import Dependence, is_read
from undertow.analysis.footprint import Evaluator
from undertow.analysis.independence import is_independent
from undertow.analysis.min_cut import Edge, minimum_cut
from undertow.analysis.nest import counters, extents, is_from_memory, outside_loops
from undertow.autodiff.activity import active_values
from undertow.autodiff.wanted import differentiated, numbers_read
from undertow.ir.builder import Builder
from undertow.ir.nodes import Const, Function, Op, Value, carried
from undertow.ir.operations import ACCESSES, LOOPS
from undertow.ir.scalar import SCALAR

# Prices are in cycles.
_LEAST_GAIN = 50_000  # A smaller gain is not worth compiling the kernel once more.
_ARRAY_PRICE = 20_000  # Python spends this on each array that is saved.
_SAVED_BYTE = 0.5  # It is read only after all later launches, when it has left the caches.
_KEPT_BYTE = 0.05  # An argument is copied only if a later launch overwrites it.
_VECTOR_OP, _SCALAR_OP, _GATHER = 1 / 12, 0.5, 1.5
_CALL_BYTE = 2.0  # A call is taken to spend this on each byte of its arrays.
_USUAL_TRIPS = 16  # This is assumed of a loop whose length the arguments do not give.
_MOST_TRIPS = 1 << 30  # A bound beyond this is only that of an integer's type.
# The iterations of a parallel loop can be replayed in no memory, so what is saved of one may have
# at most this many times as many elements as the arguments.
_MOST_GROWTH = 4
_SMALL = 1 << 19  # An array of this many bytes may grow by more.
_MOST_BYTES = 1 << 30


class Saved(NamedTuple):
    """A number or an array that is saved at the indices `counters`."""

    value: Value
    counters: tuple[Value, ...]
    shape: tuple[Value, ...]  # The arguments give these bounds. A parameter needs none.
    before: Op | None = None  # An array is saved ahead of this, or else after the launch.
    loads: tuple[Op, ...] = ()  # These read what is saved `before`.

    @property
    def is_argument(self) -> bool:
        """Whether it is a parameter as the launch leaves it, which needs no array of its own."""
        return self.value.is_array and not (self.value.op or self.before)


Saving = tuple[Saved, ...]


class _Final(NamedTuple):
    """This node stands for an array as it is after the launch."""

    array: Value
    is_final: bool = True  # With False, it stands for the contents at earlier times.


class _Snapshot(NamedTuple):
    """This node stands for an array as it is from `before` until it is next written."""

    array: Value
    before: Op


class _Rerun(NamedTuple):
    """This node stands for running a loop forwards, apart from its run in the backward sweep."""

    loop: Op
    is_rerun: bool = True


def may_gain(function: Function) -> bool:
    """Whether it is more than one loop of straight code, which is quickest to run again."""
    loops = [op for op in function.body.walk() if op.code in LOOPS]
    return len(loops) > 1 or any(op.code != "parallel" for op in loops) or _has_calls(function)


def _has_calls(function: Function) -> bool:
    return any(op.code == "call" and op.writes for op in function.body.ops)


class SavingPlanner:
    def __init__(self, function: Function, shadows: Sequence[int]) -> None:
        self._dependence = Dependence(function.body)
        self._nest = nest = self._dependence.nest
        self._params = function.params
        self._active = active_values(function.body, [function.params[k] for k in shadows])
        sized = (op for op in nest.order if op.code in ("for", "parallel", "alloc"))
        sizes = (n for op in sized for n in (op.args if op.code == "alloc" else extents(op)))
        written = (array for op in nest.order for array in op.writes)
        self._shapes = {array: tuple(Builder().dims(array)) for array in dict.fromkeys(written)}
        self._sizes = list(dict.fromkeys(itertools.chain(sizes, *self._shapes.values())))
        self._evaluate = Evaluator(nest, self._sizes)
        self._plan = functools.lru_cache(64)(self._choose)
        self._is_vectorised = functools.cache(self._may_be_vectorised)
        self._overwritten: set[Op] = set()
        self._loads: dict[_Snapshot, dict[Op, None]] = {}

    def plan(self, args: Sequence[Any]) -> tuple[Saving, list[tuple[int, ...]]]:
        """Returns what to save in a launch, and the shape of each array that it then needs."""
        bounds = self._evaluate(args)
        elements = [prod(a.shape) for a, p in zip(args, self._params, strict=True) if p.is_array]
        classes = [(_rounded(high), not step) for _, high, step in bounds]
        saving = self._plan(tuple(classes), tuple(map(_rounded, elements)))
        known = dict(zip(self._sizes, bounds, strict=True)) if saving else {}
        return saving, [
            tuple(max(known[n][1], 0) for n in each.shape)
            for each in saving
            if not each.is_argument
        ]

    def _choose(self, classes: tuple[tuple[int, bool], ...], elements: tuple[int, ...]) -> Saving:
        self._bounds = {n: bound for n, (bound, _) in zip(self._sizes, classes, strict=True)}
        self._exact = {n for n, (_, exact) in zip(self._sizes, classes, strict=True) if exact}
        arrays = [param for param in self._params if param.is_array]
        self._elements = dict(zip(arrays, elements, strict=True))
        if sum(self._price(op) for op in self._nest.order) < _LEAST_GAIN:
            return ()
        edges: list[Edge] = [("wanted", node, inf) for node in self._wanted]
        prices, offers = dict[Hashable, int](), {}
        for node, needs in self._graph.items():
            inner = node
            if offer := self._offer(node):
                offers[node], inner = offer, ("computed", node)
                edges.append((node, inner, offer[1]))
            edges += [(inner, need, inf) for need in needs]
            if isinstance(node, Op | _Rerun):
                ops = [node] if isinstance(node, Op) else outside_loops(node.loop.body)
                prices[node] = sum(self._price(op) for op in ops if op in self._graph)
                edges.append((node, "paid", prices[node]))
            elif isinstance(node, _Snapshot):  # A replay would put it on a tape.
                taped = sum(map(self._taping_price, self._loads[node]))
                prices[inner] = min(taped, offer[1] - _ARRAY_PRICE) if offer else taped
                edges.append((inner, "paid", prices[inner]))
        needed = minimum_cut(edges, "wanted", "paid")
        cut = {n: offers[n] for n in offers if n in needed and ("computed", n) not in needed}
        for node in list(cut):
            for test in self._tests_around(node):
                if test not in cut and self._may_round_otherwise(test, cut):
                    if not (offer := self._offer(test)):
                        return ()
                    cut[test] = offer
        avoided = sum(price for node, price in prices.items() if node not in needed)
        is_worthwhile = avoided - sum(price for _, price in cut.values()) >= _LEAST_GAIN
        return tuple(saved for saved, _ in cut.values()) if is_worthwhile else ()

    def _tests_around(self, node: Hashable) -> list[Value]:
        """Returns the conditions under which a saved number is stored, and is not undefined."""
        path = self._nest.home(node) if isinstance(node, Value) else ()
        return [region.args[0] for region, _ in path if region.code == "if"]

    def _may_round_otherwise(self, value: Value, saved: Container[Hashable]) -> bool:
        """Whether to compute it again takes a loop, whose sums may run in another order."""
        seen, pending = set[Hashable](), list[Hashable]([value])
        while pending:
            if (node := pending.pop()) not in seen and node not in saved:
                seen.add(node)
                pending += self._graph.get(node, ())
        return any(isinstance(node, _Rerun) for node in seen)

    # The graph

    @functools.cached_property
    def _wanted(self) -> list[Hashable]:
        """The nodes that the backward sweep reads."""
        wanted: list[Hashable] = []
        for op in differentiated(self._nest, self._active):
            wanted += numbers_read(op, self._active)
            wanted += [region for region, _ in self._nest.path[op]]
            if op.code == "accumulate" and op.attr != "add":
                wanted.append(op)
            for array in op.reads if op.code == "call" else ():
                wanted += self._contents(op, array) if array not in op.writes else ()
        return list(dict.fromkeys(wanted))

    @functools.cached_property
    def _graph(self) -> dict[Hashable, list[Hashable]]:
        """Gives what each node that may be needed is computed from."""
        sources: dict[Value, Sequence[Value]] = {}
        for op in self._nest.order:
            if op.code == "if":
                arms = zip(*(block.yields for block in op.blocks), strict=True)
                sources.update(zip(op.results, arms, strict=True))
            for initial, param, following, result in carried(op):
                sources[result], sources[param] = (param,), (initial, following)
        graph: dict[Hashable, list[Hashable]] = {}
        pending = list(self._wanted)
        while pending:
            if (node := pending.pop()) not in graph:
                graph[node] = list(self._needs(node, sources))
                pending += graph[node]
        return graph

    def _needs(self, node: Hashable, sources: dict[Value, Sequence[Value]]) -> Iterator[Hashable]:
        nest = self._nest
        if isinstance(node, _Final):
            yield from (op for op in nest.uses[node.array] if node.array in op.writes)
            yield from [node.array.op] if node.array.op else ()
        elif isinstance(node, _Snapshot):
            yield _Final(node.array, False)
        elif isinstance(node, Value):
            yield from sources.get(node, ())
            yield from [node.op] if node.op else ()
            yield from [_Rerun(nest.owner[node])] if node in sources and not node.op else ()
        elif isinstance(node, Op):
            args = node.args[:1] if node.code in ("for", "while") else node.args
            yield from (arg for arg in args if not (arg.is_array or isinstance(arg, Const)))
            yield from node.body.yields[:1] if node.code == "while" else ()
            yield from (region for region, _ in nest.path[node][-1:])
            yield from map(_Rerun, nest.loops(node)[-1:] if node.writes else ())
            for array in [arg for arg in args if arg.is_array and is_read(node, arg)]:
                yield from self._contents(node, array)

    def _contents(self, read: Op, array: Value) -> Iterator[_Final | _Snapshot]:
        dependence = self._dependence
        if array.op or dependence.sees_writes(read, array):
            is_overwritten = dependence.is_overwritten(read, array)
            is_lost = is_overwritten or any(r.code in LOOPS for r, _ in self._nest.home(array))
            if is_lost and (snapshot := self._snapshot(read)):
                self._loads.setdefault(snapshot, {})[read] = None
                yield snapshot
                return
            if is_overwritten:
                self._overwritten.add(read)
            yield _Final(array, not is_overwritten and array not in read.writes)

    def _snapshot(self, load: Op) -> _Snapshot | None:
        """Returns the contents that a load sees, if a loop reads them without changing them."""
        nest, array = self._nest, load.args[0]
        if load.code != "load" or not load.indices or array not in self._shapes:
            return None
        writes = [op for op in nest.uses[array] if array in op.writes]
        block = nest.root
        for depth, (region, inner) in enumerate(nest.path[load]):
            changers = {(*(r for r, _ in nest.path[op]), op)[depth:][:1] for op in writes}
            changers |= {(array.op,)} if array.op else set()
            if (region,) not in changers and not nest.is_defined_in(array, region):
                earlier = block.ops[: block.ops.index(region)]
                start = max((k + 1 for k, op in enumerate(earlier) if (op,) in changers), default=0)
                return _Snapshot(array, block.ops[start]) if region.code in LOOPS else None
            if region.code != "for":
                break
            block = inner
        return None

    # Prices

    def _trips(self, loop: Op) -> int:
        bounds = [_MOST_TRIPS + 1] if loop.code == "while" else map(self._bounds.get, extents(loop))
        return prod(n if n and n <= _MOST_TRIPS else _USUAL_TRIPS for n in bounds)

    def _size(self, array: Value) -> int:
        op = array.op
        if op and op.code == "clone":
            return self._size(op.args[0])
        return (
            prod(min(self._bounds[n], _MOST_TRIPS) for n in op.args)
            if op
            else self._elements[array]
        )

    def _may_be_vectorised(self, loop: Op) -> bool:
        return loop.code == "parallel" or (
            loop.code == "for" and is_independent(self._dependence, loop)
        )

    def _price(self, op: Op) -> int:
        """Returns the cost of running an operation again, apart from its blocks."""
        loops, arrays = self._nest.loops(op), [arg for arg in op.args if arg.is_array]
        each = _VECTOR_OP if any(map(self._is_vectorised, loops)) else _SCALAR_OP
        if op.code in SCALAR:
            cost = SCALAR[op.code].cost
            each *= cost * (op.args[0].dtype.is_float or cost > 2)  # Cheap indexing is free.
        elif op.code in ACCESSES:
            each = _GATHER if any(map(is_from_memory, op.indices)) else 2 * each
        elif op.code in ("call", "clone"):
            data = sum(self._size(array) * array.dtype.size for array in arrays if op.writes)
            each = (
                each * (op.code == "call" and len(list(op.attr.function.body.walk())))
                + _CALL_BYTE * data
            )
        else:
            return 0
        taping = self._taping_price(op) if op.code in ACCESSES and op in self._overwritten else 0
        return int(each * prod(map(self._trips, loops))) + taping

    def _taping_price(self, load: Op) -> int:
        runs = prod(map(self._trips, self._nest.loops(load)))
        return int(_SAVED_BYTE * load.args[0].dtype.size * runs)

    def _offer(self, node: Hashable) -> tuple[Saved, int] | None:
        """Returns how a node can be saved, and at what price."""
        if isinstance(node, _Final) and node.is_final:
            value, op = node.array, node.array.op
            if op is None:
                size = self._elements[value] * value.dtype.size
                return Saved(value, (), ()), _ARRAY_PRICE + int(_KEPT_BYTE * size)
            if op.code != "alloc" or self._nest.path[op] or not self._exact.issuperset(op.args):
                return None
            return self._priced(Saved(value, (), op.args), is_limited=False)
        if isinstance(node, _Snapshot):
            steps, shape = self._nest.loops(node.before), self._shapes[node.array]
            index = tuple(loop.body.params[0] for loop in steps)
            shape = (*(loop.args[0] for loop in steps), *shape)
            snapshot = Saved(node.array, index, shape, node.before, tuple(self._loads[node]))
            return self._priced(snapshot, is_limited=False)
        if not isinstance(node, Value) or node.is_array or isinstance(node, Const):
            return None
        loops = [region for region, _ in self._nest.home(node) if region.code in LOOPS]
        is_count = node.op is not None and node.op.code == "while" and node is node.op.result
        is_given = node.op is None and (not loops or node in counters(loops[-1]))
        if is_count or is_given or any(loop.code == "while" for loop in loops):
            return None
        axes = [axis for loop in loops for axis in zip(counters(loop), extents(loop), strict=True)]
        # The last axis should be the one that runs across the lanes.
        last = loops[-1] if loops else None
        if last and not (self._is_vectorised(last) and self._bounds[axes[-1][1]] >= _USUAL_TRIPS):
            across = [counters(loop)[-1] for loop in loops if loop.code == "parallel"][:1]
            axes.sort(key=lambda axis: axis[0] in across)
        saved = Saved(node, tuple(k for k, _ in axes), tuple(n for _, n in axes))
        return self._priced(saved, is_limited=bool(loops) and loops[0].code == "parallel")

    def _priced(self, saved: Saved, is_limited: bool) -> tuple[Saved, int] | None:
        elements = prod(self._bounds[n] for n in saved.shape)
        size = elements * saved.value.dtype.size
        is_large = size > _SMALL and elements > _MOST_GROWTH * sum(self._elements.values())
        if size > _MOST_BYTES or (is_limited and is_large):
            return None
        copying = elements * 2 * _VECTOR_OP if saved.before else 0
        return saved, _ARRAY_PRICE + int(size * _SAVED_BYTE + copying)


def _rounded(n: int) -> int:
    return n if 0 < n <= 4 else 1 << (max(n, 1) - 1).bit_length()
