"""The runtime that compiled kernels call: threads, memory, failures, printing and Ctrl-C.

It is written in LLVM IR, so that installing needs no C compiler. The files of three folders are
joined into one module. `core` declares no outside function, `posix` or `windows` alone calls the
operating system, and `cpython` alone calls the interpreter.

A kernel's entry point is `i32 kernel(ptr ctx, ptr args)`. `ctx` holds the state of the launch and
is shared by its threads, and `args` is a block of 8-byte words. A kernel returns 0 on success. It
may return -1, before it has had any effect, to decline arguments that it was not specialised for.
If one of the functions below returns a status other than 0, the kernel releases its slots and
returns that status.

    core/launch.ll      i32 ut_fail(ptr ctx, i32 site, ptr values, i32 count)
                        i32 ut_poll(ptr ctx)
    core/call.ll        i32 ut_call(ptr ctx, i32 site, ptr callee, ptr block)
    core/copy.ll        i32 ut_copy_bytes(ptr ctx, ptr target, ptr source, i64 bytes)
    core/threads.ll     i32 ut_run_tasks(ptr ctx, ptr function, ptr env, i64 count)
    core/memory.ll      i32 ut_grow(ptr ctx, ptr slot, i64 bytes, i64 keep)
                        void ut_release(ptr slot)
    cpython/launch.ll   i32 ut_print(ptr ctx, i32 site, ptr values, i32 count)
"""

from undertow.backends.native.entry import Entry
from undertow.backends.native.library import symbols

__all__ = ["Entry", "symbols"]
