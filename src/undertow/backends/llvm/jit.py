"""Compiles LLVM text to object code, and links object code into this process."""

import ctypes
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, lru_cache
from typing import Any, NamedTuple, Protocol, cast

import llvmlite.binding as llvm

from undertow.backends.locks import Order, hold_across_fork
from undertow.errors import InternalError

# llvmlite holds this reentrant lock during each call into LLVM, finalisers included. Holding it
# across a fork means that no child inherits LLVM in mid-change, or the lock without its owner.
lock = llvm.ffi.lib._lock
hold_across_fork(Order.LLVM, lock)

_library_numbers = itertools.count()  # ORC never accepts a name twice.


class Machine(NamedTuple):
    """The processor that code is generated for."""

    triple: str
    cpu: str
    features: str  # An example is "+avx2,+fma,-avx512f".

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @property
    def vector_bits(self) -> int:
        """The width of the widest SIMD registers that `features` lists; SSE2 and NEON have 128."""
        features = self.features.split(",")
        return 512 if "+avx512f" in features else 256 if "+avx" in features else 128

    @property
    def has_masked_memory(self) -> bool:
        """Whether it can load and store just some lanes of a vector. SSE and NEON cannot."""
        return self.vector_bits > 128

    @property
    def vector_registers(self) -> int:
        return 32 if self.is_arm or self.vector_bits == 512 else 16


class Library(Protocol):
    """Linked code. It is unmapped when the last reference to it goes."""

    def __getitem__(self, symbol: str, /) -> int:
        """Returns the address of an exported symbol."""


@cache
def host() -> Machine:
    """Returns the machine that this process runs on."""
    features = llvm.get_host_cpu_features().flatten()
    return Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def optimise(text: str, machine: Machine, is_handwritten: bool = False) -> llvm.ModuleRef:
    """Parses, verifies and optimises a module, which needs no triple or data layout of its own."""
    with lock:
        target = _target(machine)
        module = _parse(text, target)
        with _optimiser(target, 0 if is_handwritten else 2) as (passes, builder):
            passes.run(module, builder)
        return module


@lru_cache(8)  # Kernels that differ only in their derivatives have the same text.
def compile_object(text: str, machine: Machine, is_handwritten: bool = False) -> bytes:
    """Returns a module as relocatable object code. A handwritten one is not optimised."""
    with lock, optimise(text, machine, is_handwritten) as module:
        return cast(bytes, _target(machine).emit_object(module))


def compile_in_own_context(text: str, machine: Machine, turn: AbstractContextManager[Any]) -> bytes:
    """Works as `compile_object` does, but lets other threads use LLVM while it is inside `turn`.

    LLVM allows that for modules that share no context and no target machine. llvmlite has no way
    to ask for it, so the two long calls go straight to its C functions.
    """
    library = llvm.ffi.lib
    with (
        _new_target(machine) as target,
        llvm.create_context() as context,
        _parse(text, target, context) as module,
        _optimiser(target, 2) as (passes, builder),
        llvm.ffi.OutputString() as error,
    ):
        with turn:
            library.LLVMPY_RunNewModulePassManager._cfn(passes, module, builder)
            buffer = library.LLVMPY_TargetMachineEmitToMemory._cfn(target, module, 1, error)
        if not buffer:
            raise InternalError(f"LLVM could not compile the generated code: {error}")
    start, size = library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer)
    code = ctypes.string_at(start, size)
    library.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


def assembly(text: str, machine: Machine) -> str:
    """Returns a module in the machine's assembly language, which is PTX for an NVIDIA GPU."""
    with lock, optimise(text, machine) as module:
        return cast(str, _target(machine).emit_assembly(module))


def link(code: bytes, symbols: Sequence[str], imports: Mapping[str, int]) -> Library:
    """Loads object code. Undefined symbols are taken from `imports`, or else from the process."""
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in symbols:
        builder.export_symbol(name)
    with lock:
        try:
            return cast(Library, builder.link(_linker(), f"undertow{next(_library_numbers)}"))
        except RuntimeError as error:
            raise InternalError(f"LLVM could not link the generated code: {error}") from None


def _parse(text: str, target: llvm.TargetMachine, context: Any = None) -> llvm.ModuleRef:
    # The layout is needed for parsing, since it decides the alignments that the text omits.
    header = f'target triple = "{target.triple}" target datalayout = "{target.target_data}" '
    with ExitStack() as on_failure:  # A module must not outlive its context.
        try:
            module = on_failure.enter_context(llvm.parse_assembly(header + text, context))
            module.verify()
        except RuntimeError as error:
            raise InternalError(f"LLVM rejected the generated code: {error}") from None
        on_failure.pop_all()
    return module


@contextmanager
def _optimiser(target: llvm.TargetMachine, level: int) -> Iterator[tuple[Any, Any]]:
    """Gives passes for code that is already vectorised and unrolled, and their builder."""
    options = llvm.create_pipeline_tuning_options(level)
    options.loop_vectorization = options.slp_vectorization = False
    options.loop_interleaving = options.loop_unrolling = False
    with llvm.create_pass_builder(target, options) as builder:
        passes = builder.getModulePassManager()  # Running these twice would abort the process.
        try:
            yield passes, builder
        finally:  # llvmlite's own finaliser misses this method, and would leak the pipeline.
            llvm.NewPassManager._dispose(passes)


def _new_target(machine: Machine) -> Any:
    if machine.triple == llvm.get_process_triple():
        _initialise_host()
    else:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
    triple, reloc, codemodel = machine.triple, "pic", "small"
    if machine.is_windows:  # See Note [Linking on Windows].
        triple, reloc, codemodel = f"{triple}-elf", "static", "large"
    return llvm.Target.from_triple(triple).create_target_machine(
        machine.cpu, machine.features, reloc=reloc, codemodel=codemodel
    )


_target = cache(_new_target)


@cache
def _linker() -> Any:
    _initialise_host()
    # Note [Linking on Windows]
    # JITLink keeps an object's sections together, which the small code model relies on. llvmlite
    # lacks it on Windows. The older linker there may put sections any distance apart, so code uses
    # 64-bit addresses, and is in ELF, because COFF's unwind tables have offsets of 32 bits.
    return llvm.create_lljit_compiler(use_jit_link=not host().is_windows, suppress_errors=True)


def _initialise_host() -> None:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()
