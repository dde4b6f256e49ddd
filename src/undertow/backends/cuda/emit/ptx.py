"""Emits a thread's program for an NVIDIA GPU, and compiles it to PTX."""

import re
from collections.abc import Sequence

from undertow.backends.cuda.emit.emitter import ScalarEmitter, Unit
from undertow.backends.cuda.emit.thread import Thread
from undertow.backends.cuda.schedule.mapping import WARP
from undertow.backends.llvm import jit
from undertow.backends.llvm.text import Operand, i32, i64
from undertow.errors import InternalError
from undertow.ir.types import BF16, F32, DType

_VERSION = "+ptx81"  # This is the first version with over 4 kB of parameters. It needs driver 530.
_ALWAYS_FITS = 256  # In a block of this size, every thread can have the most registers.
_SELECTABLE = re.compile(
    r"llvm\.(nvvm\.|(fabs|sqrt|fma|floor|ceil|trunc|roundeven|copysign|minimum|maximum)\.f(32|64)$"
    r"|(abs|smin|smax|umin|umax|ssub\.sat)\.i(1|8|16|32|64)$)"
)


def machine(architecture: int) -> jit.Machine:
    return jit.Machine("nvptx64-nvidia-cuda", f"sm_{architecture}", _VERSION)


def to_ptx(text: str, architecture: int) -> str:
    """Compiles a module. It rejects what LLVM cannot select, since LLVM would abort the process."""
    declared = re.findall(r"^declare [^@]*@([\w.]+)", text, re.MULTILINE)
    faults = [name for name in declared if not _SELECTABLE.match(name)]
    faults += re.findall(r"= (frem|alloca [^,]+, i\d+ %)|\b(i128|fp128|x86_fp80)\b", text)
    if faults:
        raise InternalError(f"the GPU has no instruction for {faults[0]}")
    return jit.assembly(text, machine(architecture))


class Ptx(Thread):
    GLOBAL = "ptr addrspace(1)"
    SCOPE = 'syncscope("device")'

    def __init__(self, unit: Unit, name: str, block: int, architecture: int) -> None:
        super().__init__(unit, name, block)
        self.architecture = architecture
        self.params: list[str] = []

    def helper(self, header: str) -> ScalarEmitter:
        helper = Ptx(self.unit, "", self.block, self.architecture)
        helper.out.header = header
        return helper

    def word(self, type: str, attributes: str = "") -> Operand:
        name = f"%param{len(self.params)}"
        self.params.append(f"{type} {attributes} {name}")
        return Operand(type, name)

    def pointer(self, written: bool) -> Operand:
        # A written array is never `noalias`, since LLVM would then cache its values across
        # barriers.
        return self.word(self.GLOBAL, "" if written else "noalias readonly")

    def finish(self) -> None:
        # A limit makes ptxas spill to fit more blocks, so only a block that needs a limit gets one.
        limit = f'"nvvm.maxntid"="{self.block}"' if self.block > _ALWAYS_FITS else ""
        self.out.header = f"ptx_kernel void @{self.name}({', '.join(self.params)}) {limit}"
        self.out.append("ret void")
        self.out.finish()

    def coordinates(self) -> tuple[Operand, Operand]:
        block, thread = (f"llvm.nvvm.read.ptx.sreg.{name}.x" for name in ("ctaid", "tid"))
        return self.out.call("i32", block), self.out.call("i32", thread)

    def members(self, width: int) -> Operand:
        """Returns the mask of the team's lanes in their warp."""
        if width == WARP:
            return i32(-1)
        first = self.out.binary("and", self.rank, i32(WARP - width))
        return self.out.binary("shl", i32((1 << width) - 1), first)

    def shuffle(self, bits: Operand, distance: Operand, width: int) -> Operand:
        out = self.out
        if bits.type == "i32":
            operands = self.members(width), bits, distance, i32(WARP - 1)
            return out.call("i32", "llvm.nvvm.shfl.sync.bfly.i32", *operands)
        halves = (out.convert("trunc", x, "i32") for x in (bits, out.binary("lshr", bits, i64(32))))
        low, high = (out.convert("zext", self.shuffle(x, distance, width), "i64") for x in halves)
        return out.binary("or", low, out.binary("shl", high, i64(32)))

    def barrier(self, width: int) -> None:
        if width <= WARP:
            self.out.call("void", "llvm.nvvm.bar.warp.sync", self.members(width))
        else:
            self.out.call("void", "llvm.nvvm.barrier.cta.sync.all", i32(0))

    def vote(self, flag: Operand, width: int) -> Operand:
        if width > WARP:
            return super().vote(flag, width)
        return self.out.call("i1", "llvm.nvvm.vote.any.sync", self.members(width), flag)

    def shared_words(self) -> Operand:
        definition = f"@warps = internal addrspace(3) global [{WARP} x i64] undef, align 8"
        self.unit.declarations["warps"] = definition
        return Operand("ptr addrspace(3)", "@warps")

    def has_atomic_add(self, dtype: DType) -> bool:
        return dtype is not BF16 or self.architecture >= 90

    def instruction(
        self, code: str, args: Sequence[Operand], source: DType, to: DType
    ) -> Operand | None:
        out = self.out
        if code == "cast" and F32 in (source, to) and (source.is_half or to.is_half):
            half = "bfloat" if BF16 in (source, to) else "half"
            if source.is_half:
                return out.convert("fpext", out.convert("bitcast", args[0], half), "float")
            return out.convert("bitcast", out.convert("fptrunc", args[0], half), "i16")
        # The instruction is within 2 ulp, even for subnormals.
        if source is F32 and code == "rsqrt":
            return out.call("float", "llvm.nvvm.rsqrt.approx.f", *args)
        if source is F32 and code in ("min", "max") and self.architecture >= 80:
            return out.intrinsic(f"{code}imum", *args)
        return None
