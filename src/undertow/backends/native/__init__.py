"""The runtime that compiled kernels call: threads, memory, failures, printing and Ctrl-C.

It is written in LLVM IR, so that installing needs no C compiler. A kernel's entry point is
`i32 kernel(ptr ctx, ptr args)`. `ctx` stands for the launch and is shared by its threads; `args` is
a block of 8-byte words. A kernel may return -1, before any effect, to decline arguments that it
was not specialised for. Otherwise 0 is success, and a kernel that gets any other status from these
functions releases its slots and returns that status.

    launch.ll   i32 ut_fail(ptr ctx, i32 site, ptr values, i32 count)
                i32 ut_print(ptr ctx, i32 site, ptr values, i32 count)
                i32 ut_poll(ptr ctx)
    call.ll     i32 ut_call(ptr ctx, i32 site, ptr callee, ptr block)
    copy.ll     i32 ut_copy_bytes(ptr ctx, ptr target, ptr source, i64 bytes)
    threads.ll  i32 ut_run_tasks(ptr ctx, ptr fn, ptr env, i64 count)
    memory.ll   i32 ut_grow(ptr ctx, ptr slot, i64 bytes, i64 keep)
                void ut_release(ptr slot)

`copy.ll` also has a whole kernel, which copies bytes.
"""

from undertow.backends.native.entry import Entry
from undertow.backends.native.library import symbols

__all__ = ["Entry", "symbols"]
