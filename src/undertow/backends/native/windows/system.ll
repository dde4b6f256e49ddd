; Threads, time and memory on Windows. It defines the same functions as `posix/system.ll`.

declare i32 @CloseHandle(ptr)
declare ptr @CreateThread(ptr, i64, ptr, ptr, i32, ptr)
declare i32 @GetCurrentThreadId()
declare i32 @QueryPerformanceCounter(ptr)
declare i32 @QueryPerformanceFrequency(ptr)
declare i32 @SwitchToThread()
declare void @_aligned_free(ptr)
declare ptr @_aligned_malloc(i64, i64)

define internal i64 @thread_id() nounwind alwaysinline {
  %id = call i32 @GetCurrentThreadId()
  %word = zext i32 %id to i64
  ret i64 %word
}

define internal i1 @start_thread(ptr %function, ptr %argument) nounwind {
  ; The flag is STACK_SIZE_PARAM_IS_A_RESERVATION, without which the whole stack is committed.
  %handle = call ptr @CreateThread(
    ptr null, i64 $STACK_BYTES, ptr %function, ptr %argument, i32 u0x10000, ptr null)
  %refused = icmp eq ptr %handle, null
  br i1 %refused, label %failed, label %detach
detach:
  call i32 @CloseHandle(ptr %handle)
  ret i1 true
failed:
  ret i1 false
}

define internal void @yield_core() nounwind alwaysinline {
  call i32 @SwitchToThread()
  ret void
}

define i64 @ut_now() nounwind noinline {
  %word = alloca i64
  call i32 @QueryPerformanceFrequency(ptr %word)
  %frequency = load i64, ptr %word
  call i32 @QueryPerformanceCounter(ptr %word)
  %ticks = load i64, ptr %word
  %frequency.real = sitofp i64 %frequency to double
  %ticks.real = sitofp i64 %ticks to double
  %seconds = fdiv double %ticks.real, %frequency.real
  %nanoseconds = fmul double %seconds, 1.0e9
  %now = fptosi double %nanoseconds to i64
  ret i64 %now
}

define internal ptr @allocate_aligned(i64 %bytes) nounwind alwaysinline {
  %data = call ptr @_aligned_malloc(i64 %bytes, i64 64)
  ret ptr %data
}

define internal void @free_aligned(ptr %data) nounwind alwaysinline {
  call void @_aligned_free(ptr %data)
  ret void
}

; Large pages need a privilege that users seldom have.
define internal void @prefer_huge_pages(ptr %data, i64 %bytes) nounwind alwaysinline {
  ret void
}
