; Threads, time and memory on a POSIX system.

declare i32 @clock_gettime(i32, ptr)
declare void @free(ptr)
declare i32 @madvise(ptr, i64, i32)
declare i32 @posix_memalign(ptr, i64, i64)
declare i32 @pthread_attr_destroy(ptr)
declare i32 @pthread_attr_init(ptr)
declare i32 @pthread_attr_setstacksize(ptr, i64)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i64 @pthread_self()
declare i32 @sched_yield()

; Returns the number that `threading.get_ident` gives for this thread.
define internal i64 @thread_id() nounwind alwaysinline {
  %id = call i64 @pthread_self()
  ret i64 %id
}

; Starts a thread that runs `function(argument)`. Returns whether the system allowed it.
define internal i1 @start_thread(ptr %function, ptr %argument) nounwind {
  %attributes = alloca [32 x i64], align 16  ; This holds any system's pthread_attr_t.
  %thread = alloca i64
  call i32 @pthread_attr_init(ptr %attributes)
  call i32 @pthread_attr_setstacksize(ptr %attributes, i64 $STACK_BYTES)
  %error = call i32 @pthread_create(ptr %thread, ptr %attributes, ptr %function, ptr %argument)
  call i32 @pthread_attr_destroy(ptr %attributes)
  %started = icmp eq i32 %error, 0
  ret i1 %started
}

define internal void @yield_core() nounwind alwaysinline {
  call i32 @sched_yield()
  ret void
}

; Returns the time of a monotonic clock, in nanoseconds.
define i64 @ut_now() nounwind noinline {
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 $CLOCK_MONOTONIC, ptr %time)
  %seconds = load i64, ptr %time
  %fraction.at = getelementptr i64, ptr %time, i64 1
  %fraction = load i64, ptr %fraction.at
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  ret i64 %now
}

; Returns memory that is aligned to 64 bytes, or null.
define internal ptr @allocate_aligned(i64 %bytes) nounwind {
  %data.at = alloca ptr
  %error = call i32 @posix_memalign(ptr %data.at, i64 64, i64 %bytes)
  %failed = icmp ne i32 %error, 0
  %data = load ptr, ptr %data.at
  %result = select i1 %failed, ptr null, ptr %data
  ret ptr %result
}

define internal void @free_aligned(ptr %data) nounwind alwaysinline {
  call void @free(ptr %data)
  ret void
}

; Huge pages, where the system has them, make the first touch several times cheaper.
define internal void @prefer_huge_pages(ptr %data, i64 %bytes) nounwind {
  %page = call ptr @llvm.ptrmask.p0.i64(ptr %data, i64 -$PAGE_BYTES)
  call i32 @madvise(ptr %page, i64 %bytes, i32 $ADVICE)
  ret void
}
