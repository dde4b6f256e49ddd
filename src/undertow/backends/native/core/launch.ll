; The state of one launch, its failures, and the polling for signals.

; A launch lives on the launching thread's stack. The thread that fails first sets the status, and
; only that thread writes the site, the count and the values. They are read once every thread has
; finished.
%Launch = type {
  i32,                  ; 0 status
  i32,                  ; 1 site
  i64,                  ; 2 number of values
  i64,                  ; 3 greatest number of threads
  i64,                  ; 4 @generation at the start
  ptr,                  ; 5 the tuple of an `Entry`: address, fail, show, library
  [3 x ptr],            ; 6 a Python exception as PyErr_Fetch gives it, protected by the GIL
  [$MAX_VALUES x i64]   ; 7 values
}

@main_thread = internal global i64 0  ; Python runs signal handlers on this thread.
@generation = internal global i64 0   ; It increases in the child of a fork.
@next_poll = internal global i64 0, align 128  ; Only the main thread uses it.

; Python calls this on loading, and in the child of each fork, where no other thread has survived.
define void @ut_adopt_process(i64 %main) nounwind {
  store i64 %main, ptr @main_thread
  atomicrmw add ptr @generation, i64 1 monotonic
  call void @forget_workers()
  ret void
}

define internal void @begin(ptr %ctx, ptr %entry, i64 %threads) nounwind {
  call void @llvm.memset.p0.i64(ptr %ctx, i8 0, i64 64, i1 false)  ; This clears all but the values.
  %threads.at = getelementptr %Launch, ptr %ctx, i32 0, i32 3
  store i64 %threads, ptr %threads.at
  %generation = load i64, ptr @generation
  %generation.at = getelementptr %Launch, ptr %ctx, i32 0, i32 4
  store i64 %generation, ptr %generation.at
  %entry.at = getelementptr %Launch, ptr %ctx, i32 0, i32 5
  store ptr %entry, ptr %entry.at
  ret void
}

define internal i32 @status(ptr %ctx) nounwind {
  %status = load atomic i32, ptr %ctx monotonic, align 4
  ret i32 %status
}

; Sets the status unless it is set already. Returns whether it did.
define internal i1 @stop(ptr %ctx, i32 %status) nounwind {
  %exchange = cmpxchg ptr %ctx, i32 0, i32 %status monotonic monotonic
  %first = extractvalue { i32, i1 } %exchange, 1
  ret i1 %first
}

define internal void @record(ptr %ctx, i32 %status, i32 %site, ptr %values, i32 %given) nounwind {
  %first = call i1 @stop(ptr %ctx, i32 %status)
  br i1 %first, label %write, label %done
write:
  %site.at = getelementptr %Launch, ptr %ctx, i32 0, i32 1
  store i32 %site, ptr %site.at
  %kept = call i32 @llvm.umin.i32(i32 %given, i32 $MAX_VALUES)
  %count = zext i32 %kept to i64
  %count.at = getelementptr %Launch, ptr %ctx, i32 0, i32 2
  store i64 %count, ptr %count.at
  %values.at = getelementptr %Launch, ptr %ctx, i32 0, i32 7
  %size = shl i64 %count, 3
  call void @llvm.memcpy.p0.p0.i64(ptr %values.at, ptr %values, i64 %size, i1 false)
  br label %done
done:
  ret void
}

; Fails the launch with `count` 64-bit values that describe why.
define i32 @ut_fail(ptr %ctx, i32 %site, ptr %values, i32 %count) nounwind {
  call void @record(ptr %ctx, i32 $FAILED, i32 %site, ptr %values, i32 %count)
  ret i32 $FAILED
}

; Returns the launch's status. On the main thread it first runs the signal handlers that are due;
; that thread is never a worker, so the launch is its own. Other threads do not take the GIL. Python
; would run no handler on them, and at exit it ends a thread that asks for the GIL, although workers
; may still be using that thread's stack.
define i32 @ut_poll(ptr %ctx) nounwind noinline {
  %self = call i64 @thread_id()
  %main = load i64, ptr @main_thread
  %is_main = icmp eq i64 %self, %main
  br i1 %is_main, label %look_at_clock, label %done
look_at_clock:
  %now = call i64 @ut_now()
  %next = load i64, ptr @next_poll
  %due = icmp sge i64 %now, %next
  br i1 %due, label %run_handlers, label %look_for_fork
run_handlers:
  %later = add i64 %now, $POLL_NS
  store i64 %later, ptr @next_poll
  call void @run_signal_handlers(ptr %ctx)
  br label %look_for_fork
look_for_fork:
  %forked = call i1 @forked(ptr %ctx)
  br i1 %forked, label %abandon, label %done
abandon:
  call i1 @stop(ptr %ctx, i32 $FORKED)
  br label %done
done:
  %status = call i32 @status(ptr %ctx)
  ret i32 %status
}

; Returns whether the launch began in the parent of this process.
define internal i1 @forked(ptr %ctx) nounwind {
  %then.at = getelementptr %Launch, ptr %ctx, i32 0, i32 4
  %then = load i64, ptr %then.at
  %now = load atomic i64, ptr @generation monotonic, align 8
  %differ = icmp ne i64 %then, %now
  ret i1 %differ
}
