; Small kernels that exercise the runtime. Each reads its arguments as an array of words.

declare i32 @ut_run_tasks(ptr, ptr, ptr, i64)
declare i32 @ut_grow(ptr, ptr, i64, i64)
declare void @ut_release(ptr)
declare i32 @ut_fail(ptr, i32, ptr, i32)
declare i32 @ut_print(ptr, i32, ptr, i32)
declare i32 @ut_poll(ptr)
declare i32 @PyThread_get_thread_ident()  ; Its result has only 32 bits on Windows.

; task function, count, then the words that the task function reads
define i32 @parallel(ptr %ctx, ptr %args) {
  %words = load { ptr, i64 }, ptr %args
  %fn = extractvalue { ptr, i64 } %words, 0
  %count = extractvalue { ptr, i64 } %words, 1
  %env = getelementptr i64, ptr %args, i64 2
  %status = call i32 @ut_run_tasks(ptr %ctx, ptr %fn, ptr %env, i64 %count)
  ret i32 %status
}

; A task that is itself a parallel loop.
define i32 @nest(ptr %ctx, ptr %env, i64 %task) {
  %status = call i32 @parallel(ptr %ctx, ptr %env)
  ret i32 %status
}

; status
define i32 @give(ptr %ctx, ptr %args) {
  %status = load i32, ptr %args
  ret i32 %status
}

; counters
define i32 @tally(ptr %ctx, ptr %env, i64 %task) {
  %counters = load ptr, ptr %env
  %counter = getelementptr i64, ptr %counters, i64 %task
  atomicrmw add ptr %counter, i64 1 monotonic
  ret i32 0
}

; thread of each task, arrivals, quorum: waits until that many tasks have arrived
define i32 @meet(ptr %ctx, ptr %env, i64 %task) {
  %words = load { ptr, ptr, i64 }, ptr %env
  %threads = extractvalue { ptr, ptr, i64 } %words, 0
  %arrivals = extractvalue { ptr, ptr, i64 } %words, 1
  %quorum = extractvalue { ptr, ptr, i64 } %words, 2
  %ident = call i32 @PyThread_get_thread_ident()
  %self = zext i32 %ident to i64
  %thread = getelementptr i64, ptr %threads, i64 %task
  store i64 %self, ptr %thread
  atomicrmw add ptr %arrivals, i64 1 seq_cst
  br label %look
look:
  %arrived = load atomic i64, ptr %arrivals seq_cst, align 8
  %all = icmp sge i64 %arrived, %quorum
  br i1 %all, label %done, label %poll
poll:
  %status = call i32 @ut_poll(ptr %ctx)
  %sound = icmp eq i32 %status, 0
  br i1 %sound, label %look, label %stop
stop:
  ret i32 %status
done:
  ret i32 0
}

; Two tasks meet, and then the worker's meets again, by the next three words.
define i32 @straggle(ptr %ctx, ptr %env, i64 %task) {
  %status = call i32 @meet(ptr %ctx, ptr %env, i64 %task)
  %first = icmp eq i64 %task, 0
  br i1 %first, label %done, label %again
again:
  %rest = getelementptr i64, ptr %env, i64 3
  %later = call i32 @meet(ptr %ctx, ptr %rest, i64 %task)
  ret i32 %later
done:
  ret i32 %status
}

; Meets, then prints the task's number.
define i32 @announce(ptr %ctx, ptr %env, i64 %task) {
  %value = alloca i64
  store i64 %task, ptr %value
  call i32 @meet(ptr %ctx, ptr %env, i64 %task)
  %status = call i32 @ut_print(ptr %ctx, i32 3, ptr %value, i32 1)
  ret i32 %status
}

; counters, first task that fails, count of values, values
define i32 @trip(ptr %ctx, ptr %env, i64 %task) {
  call i32 @tally(ptr %ctx, ptr %env, i64 %task)
  %words = load { ptr, i64, i32 }, ptr %env
  %first = extractvalue { ptr, i64, i32 } %words, 1
  %count = extractvalue { ptr, i64, i32 } %words, 2
  %bad = icmp sge i64 %task, %first
  br i1 %bad, label %fail, label %done
fail:
  %values = getelementptr i64, ptr %env, i64 3
  %site = trunc i64 %task to i32
  %status = call i32 @ut_fail(ptr %ctx, i32 %site, ptr %values, i32 %count)
  ret i32 %status
done:
  ret i32 0
}

; slot, bytes, keep
define i32 @grow(ptr %ctx, ptr %args) {
  %words = load { ptr, i64, i64 }, ptr %args
  %slot = extractvalue { ptr, i64, i64 } %words, 0
  %bytes = extractvalue { ptr, i64, i64 } %words, 1
  %keep = extractvalue { ptr, i64, i64 } %words, 2
  %status = call i32 @ut_grow(ptr %ctx, ptr %slot, i64 %bytes, i64 %keep)
  ret i32 %status
}

; slot
define i32 @release(ptr %ctx, ptr %args) {
  %slot = load ptr, ptr %args
  call void @ut_release(ptr %slot)
  ret i32 0
}

; sums, length: pushes task, task + 1, ... on a tape, then adds them up
define i32 @tape(ptr %ctx, ptr %env, i64 %task) {
  %slot = alloca { ptr, i64 }
  store { ptr, i64 } zeroinitializer, ptr %slot
  %words = load { ptr, i64 }, ptr %env
  %sums = extractvalue { ptr, i64 } %words, 0
  %length = extractvalue { ptr, i64 } %words, 1
  br label %push
push:
  %top = phi i64 [ 0, %0 ], [ %above, %push ]
  %above = add i64 %top, 1
  %keep = shl i64 %top, 3
  %bytes = shl i64 %above, 3
  call i32 @ut_grow(ptr %ctx, ptr %slot, i64 %bytes, i64 %keep)
  %data = load ptr, ptr %slot
  %place = getelementptr i64, ptr %data, i64 %top
  %value = add i64 %task, %top
  store i64 %value, ptr %place
  %more = icmp slt i64 %above, %length
  br i1 %more, label %push, label %pop
pop:
  %left = phi i64 [ %length, %push ], [ %below, %pop ]
  %partial = phi i64 [ 0, %push ], [ %sum, %pop ]
  %below = sub i64 %left, 1
  %item.at = getelementptr i64, ptr %data, i64 %below
  %item = load i64, ptr %item.at
  %sum = add i64 %partial, %item
  %any = icmp sgt i64 %below, 0
  br i1 %any, label %pop, label %done
done:
  call void @ut_release(ptr %slot)
  %sum.at = getelementptr i64, ptr %sums, i64 %task
  store i64 %sum, ptr %sum.at
  ret i32 0
}
