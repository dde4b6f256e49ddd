"""Computes a sum, the kernels that lead to it, and their gradient, in one pass.

A reverse kernel replays its forward kernel, so the forward run is needed only for its output. If
that output goes on to a loss, even the output is not needed. So a large launch that fills a new
array is recorded as usual, but postponed. If a sum over that array follows, the launches are
composed (`passes.compose_loss`), and the reverse derivative of the whole runs at once. It gives the
sum and its gradient, which the backward sweep has only to scale.

If the arrays are read after all, the launches run, and the same kernels are not composed again.
Under `deterministic` nothing is learnt in that way, since every call must give the same bits.
"""

import sys
import weakref
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, NamedTuple

from undertow.analysis.cost import Shapes, count_runs
from undertow.backends.guards import Guard, Specialiser, holds
from undertow.ir.types import Type
from undertow.passes.compose_loss import Composable, Link, as_composable, compose
from undertow.runtime.array import copying
from undertow.runtime.devices import device_among
from undertow.runtime.launch.dispatch import Slots, Transform, replaying
from undertow.runtime.launch.program import Derivatives, Program, compiler, prepare
from undertow.runtime.memory.layout import Shape, dense
from undertow.runtime.memory.pool import Lease
from undertow.runtime.memory.storage import Span, Storage, Untouched, next_serial, shape_only
from undertow.runtime.options import settings
from undertow.transforms.shadow import covers
from undertow.transforms.tape.postponing import Postponed
from undertow.transforms.tape.saved_arrays import SavedArrays
from undertow.transforms.tape.summing import Presummed, Sum, Summed
from undertow.transforms.tape.sweep import AdjointKey, Launched, Place, Record, keep_slots
from undertow.transforms.tape.tallies import Tally

_LEAST_SIZE = 512  # A launch needs an array with this many elements.
_WORTH_POSTPONING = 1 << 21  # A launch that starts a chain needs this many operations.
_WORTH_IT_ALONE = 40  # A sum with no chain needs this many operations for each gradient element.
_MOST_LINKS = 8
_MOST_VARIANTS = 8
_MOST_SIZES = 256
_SPARE_BYTES = 1 << 20  # The gradient may take this much, plus four times the memory that is saved.


class _Sized:
    """What is known of a program's launches on arguments of certain sizes."""

    def __init__(self, work: int) -> None:
        self.work, self.is_examined = work, False
        self.part: Composable | None = None


class _Kernel:
    """What is known of one program."""

    def __init__(self, program: Program) -> None:
        self.sums: dict[tuple[Any, ...], Sum] = {}  # These sums end with this program.
        self._work: Callable[[Shapes], int] = count_runs(program.function, None)
        self._parts: list[tuple[list[Guard], Composable | None]] = []
        self._sized: dict[tuple[Any, ...], _Sized] = {}

    def sized(self, slots: Slots) -> _Sized:
        sizes = [x.layout if type(x) is Span else type(x) is float or x for x in slots]
        key = (settings.options.deterministic, *sizes)
        if (sized := self._sized.get(key)) is None:
            if len(self._sized) >= _MOST_SIZES:
                self._sized = {}
            sized = self._sized[key] = _Sized(self._work(lambda k: slots[k].shape))
        return sized

    def part(self, program: Program, slots: Slots) -> Composable | None:
        for guards, part in self._parts:
            if all(holds(guard, slots) for guard in guards):
                return part
        has_too_many = len(self._parts) >= _MOST_VARIANTS and not settings.options.deterministic
        if has_too_many or program.with_serial_atomics is not program:
            return None
        if program.has_reverse_rules:  # A rule that clips, say, must see the true cotangent.
            return None
        with compiler.lock:
            shape_facts = Specialiser(program.function, slots)
            part = as_composable(program.function, program.writes[0], shape_facts)
            self._parts.append((shape_facts.guards(), part))
        return part


_kernels: weakref.WeakKeyDictionary[Program, _Kernel] = weakref.WeakKeyDictionary()


def _kernel(program: Program) -> _Kernel:
    if program not in _kernels:
        with compiler.lock:
            _kernels[program] = _Kernel(program)
    return _kernels[program]


class Plan(NamedTuple):
    """How a launch joins the end of a `chain` (see `Link`). The fused loop covers `shape`."""

    part: Composable
    chain: tuple["_Member", ...]
    handed: dict[int, "_Member"]
    is_reshaped: bool
    shape: Shape


class _Member(Postponed):
    """A postponed launch that may become part of a sum."""

    def __init__(self, derivatives: Derivatives, slots: Slots, plan: Plan, tally: Tally) -> None:
        super().__init__(derivatives.program, slots)
        self.plan, self.tally, self.serial = plan, tally, next_serial()
        self.sum: Sum | None = None  # This is the sum that it has been part of.

    def with_chain(self) -> tuple["_Member", ...]:
        return *self.plan.chain, self

    def ran(self) -> None:
        if self.sum:
            self.sum.is_wasteful = True


class Fusion:
    """Fuses the loss of one `grad` that has no transform around it. `finish` must be called."""

    def __init__(self, saved_arrays: SavedArrays) -> None:
        self._saved_arrays, self._handled = saved_arrays, sys.exception()
        self._members: MutableMapping[Storage, _Member] = {}

    def allocated(self, span: Span) -> None:
        if span.layout.size >= _LEAST_SIZE or self._members:
            Untouched(span.storage, Fusion)

    def take(
        self,
        transform: Transform,
        derivatives: Derivatives,
        slots: Slots,
        places: list[Place],
        created: Sequence[AdjointKey],
        tally: Tally,
    ) -> Record | None:
        """Returns the record of a launch that is postponed or ends a sum, and otherwise None."""
        program, saved_arrays = derivatives.program, self._saved_arrays
        if len(program.writes) > 1 or not (plan := self._plan(program, slots)):
            return None
        if not plan.part.total:
            kept, steady = keep_slots(saved_arrays, derivatives, slots), list(slots)
            # A promise is relied on only for what the launch tape would keep by reference anyway.
            unneeded = program.reads.difference(derivatives.needs)
            for k in (k for k in unneeded if slots[k].is_promised and not slots[k].is_active):
                steady[k] = slots[k] if saved_arrays.is_recorded else copying.snapshot(slots[k])
            for k in (k for k in program.reads if slots[k].is_volatile):
                is_kept = k in derivatives.needs and not (kept[k].box or kept[k].is_sparse)
                steady[k] = (kept[k] if is_kept else saved_arrays.keep(slots[k], program, k)).span
            for k in program.reads - plan.handed.keys():
                if pending_launch := slots[k].storage.pending_launch:
                    pending_launch()  # Otherwise a whole time loop would be postponed.
            storage = slots[plan.part.output].storage
            storage.watchers.pop(Fusion, None)
            self._members = self._members or weakref.WeakKeyDictionary()
            self._members[storage] = _Member(derivatives, steady, plan, tally)
            return Launched(derivatives, kept, places, created)
        if not (summed := self._sum(transform, program, slots, plan)):
            return None
        whole, pairs = summed
        tally.launches -= 1
        saved_arrays.bytes += sum(gradient.layout.nbytes for _, gradient in pairs)
        gradients = [((x.storage.shadows[transform], x.offset, x.layout), g) for x, g in pairs]
        return Presummed(whole, places[derivatives.written_shadows[0]], gradients, created)

    def _plan(self, program: Program, slots: Slots) -> Plan | None:
        for k in program.arrays:
            if slots[k].layout.size >= _LEAST_SIZE or slots[k].storage.pending_launch:
                break
        else:
            return None
        options, out = settings.options, slots[program.writes[0]]
        is_journalled = len(replaying) > self._saved_arrays.is_recorded
        if not options.is_native or is_journalled or program.is_idle:
            return None
        if not _is_new(out, program.writes[0] in program.fills):
            return None
        if (
            device_among(slots) != "cpu"
            or sum(slots[k].storage is out.storage for k in program.arrays) > 1
        ):
            return None
        if out.shape and any(slots[k].is_volatile and slots[k].is_active for k in program.reads):
            return None
        kernel = _kernel(program)
        sized, handed = kernel.sized(slots), self._handed(program, slots)
        if not handed and sized.work < _WORTH_POSTPONING:
            return None
        if not sized.is_examined:
            sized.part, sized.is_examined = kernel.part(program, slots), True
        if (part := sized.part) is None:
            return None
        if handed and (plan := _joined(part, slots, handed)):
            return plan
        return Plan(part, (), {}, False, out.shape)

    def _handed(self, program: Program, slots: Slots) -> dict[int, _Member]:
        """Returns the postponed launches whose outputs this one reads, by position."""
        pending_launch = [
            k for k in program.arrays if slots[k].storage.pending_launch and k in program.reads
        ]
        if not pending_launch:
            return {}
        found = {k: self._members.get(slots[k].storage) for k in pending_launch}
        pending = {
            k: member
            for k, member in found.items()
            if member and all(each.is_pending for each in member.with_chain())
        }
        heads = {k: member.with_chain()[0] for k, member in pending.items()}
        first = next(iter(heads.values()), None)
        return {k: member for k, member in pending.items() if heads[k] is first}

    def _sum(
        self, transform: Transform, program: Program, slots: Slots, plan: Plan
    ) -> Summed | None:
        """Runs a sum together with its chain, or returns None if that would not pay."""
        if not plan.chain:
            size = sum([slots[k].layout.size for k in program.floats if slots[k].storage.shadows])
            if _kernel(program).sized(slots).work < _WORTH_IT_ALONE * size:
                return None
        launches = [*[(m.program, m.slots, m.plan) for m in plan.chain], (program, slots, plan)]
        gathered = _Gathered(plan.chain)
        links = tuple([gathered.link(*each) for each in launches])
        active = tuple(
            k for k in sorted(gathered.read) if transform in gathered.slots[k].storage.shadows
        )
        layouts = [gathered.slots[k].layout for k in active]
        if plan.chain:
            spared = max(m.slots[m.plan.part.output].layout.nbytes for m in plan.chain)
            if sum(layout.nbytes for layout in layouts) > 4 * spared + _SPARE_BYTES:
                return None
        if any(layout.dtype.is_half for layout in layouts):
            return None
        sums, key = _kernel(program).sums, (links, tuple(gathered.types))
        if key not in sums:
            name = "+".join(each[0].name for each in launches)
            with compiler.lock:
                sums[key] = Sum(prepare(compose(name, *key), name))
        whole = sums[key]
        for member in plan.chain:
            member.ran()  # A second sum over it costs more than running it would have.
        if whole.is_wasteful and not settings.options.deterministic:
            return None
        summed = whole.run(gathered.slots, active, slots[plan.part.output])
        for member in plan.chain if summed else ():
            member.tally.launches -= member.sum is None
            member.sum = whole
        return summed

    def finish(self) -> None:
        """Runs the postponed launches whose outputs are alive, except after Ctrl-C."""
        error = sys.exception()
        if not self._members or (
            isinstance(error, KeyboardInterrupt) and error is not self._handled
        ):
            return
        for member in list(self._members.values()):
            member.run()


def _is_new(out: Span, is_filled: bool) -> bool:
    """Whether `out` is the whole of a private storage that holds nothing of use."""
    storage = out.storage
    if (
        type(storage.owner) is not Lease
        or storage.exports
        or storage.is_foreign
        or storage.pending_launch
    ):
        return False
    if not covers(out.layout, storage.nbytes):
        return False
    is_unwatched = all(type(watcher) is Untouched for watcher in storage.watchers.values())
    return is_unwatched and (is_filled or Fusion in storage.watchers)


def _joined(part: Composable, slots: Slots, handed: dict[int, _Member]) -> Plan | None:
    members = {each for member in handed.values() for each in member.with_chain()}
    chain = tuple(sorted(members, key=lambda member: member.serial))
    if len(chain) >= _MOST_LINKS or not part.owned.issuperset(handed):
        return None
    for k, member in handed.items():
        given, made = slots[k].layout, member.slots[member.plan.part.output].layout
        if given.dtype is not made.dtype or not covers(given, made.nbytes):
            return None
    is_deep_enough = len(part.loop.args) >= len(chain[0].plan.part.loop.args)
    if is_deep_enough and all(slots[k].shape == m.plan.shape for k, m in handed.items()):
        return Plan(part, chain, handed, False, slots[part.output].shape)
    shape, *others = {member.plan.shape for member in handed.values()}
    if part.is_elementwise and not others and all(slots[k].layout.dense for k in part.owned):
        return Plan(part, chain, handed, True, shape)
    return None


class _Gathered:
    """The slots of a composed kernel, with one for each distinct view."""

    def __init__(self, chain: Sequence[_Member]) -> None:
        self._chain = chain
        self.slots: list[Any] = []
        self.types: list[Type] = []
        self.read: set[int] = set()
        self._known: dict[tuple[Any, ...], int] = {}

    def link(self, program: Program, slots: Slots, plan: Plan) -> Link:
        part = plan.part
        inner = {*plan.handed, part.output}
        viewed = sorted(part.owned - inner) if plan.is_reshaped else []
        sources = []
        for k, param in enumerate(program.function.params):
            if not param.is_array or (k in program.reads and k not in inner and k not in viewed):
                sources.append(self._add(slots[k], param.type))
            else:
                sources.append(self._append(shape_only(slots[k].layout), param.type))
        views = [(k, slots[k].seen_as(dense(slots[k].layout.dtype, plan.shape))) for k in viewed]
        return Link(
            part,
            tuple(sources),
            tuple([(k, self._chain.index(member)) for k, member in plan.handed.items()]),
            tuple([(k, self._add(v, v.layout.type)) for k, v in views])
            if plan.is_reshaped
            else None,
        )

    def _append(self, slot: Any, kind: Type) -> int:
        self.slots.append(slot)
        self.types.append(kind)
        return len(self.slots) - 1

    def _add(self, slot: Any, kind: Type) -> int:
        if type(slot) is not Span:
            return self._append(slot, kind)
        key = slot.storage, slot.view, kind
        if key not in self._known:
            self._known[key] = position = self._append(slot, kind)
            if slot.layout.dtype.is_float:
                self.read.add(position)
        return self._known[key]
