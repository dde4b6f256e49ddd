; The binary semaphores on which the pool's threads sleep. Each is one of CPython's own locks, which
; any thread may release, and which needs no GIL.

declare i32 @PyThread_acquire_lock(ptr, i32)
declare i32 @PyThread_acquire_lock_timed(ptr, i64, i32)
declare ptr @PyThread_allocate_lock()
declare void @PyThread_release_lock(ptr)

; Stores a new semaphore at `place` unless one is there. Returns whether one is there afterwards.
define internal i1 @semaphore_create(ptr %place) nounwind noinline {
  %old = load ptr, ptr %place
  %missing = icmp eq ptr %old, null
  br i1 %missing, label %allocate, label %present
allocate:
  %lock = call ptr @PyThread_allocate_lock()
  %failed = icmp eq ptr %lock, null
  br i1 %failed, label %absent, label %hold
hold:
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  store ptr %lock, ptr %place
  br label %present
present:
  ret i1 true
absent:
  ret i1 false
}

define internal void @semaphore_post(ptr %semaphore) nounwind alwaysinline {
  call void @PyThread_release_lock(ptr %semaphore)
  ret void
}

define internal void @semaphore_wait(ptr %semaphore) nounwind alwaysinline {
  call i32 @PyThread_acquire_lock(ptr %semaphore, i32 1)
  ret void
}

; Returns whether the semaphore was posted in time.
define internal i1 @semaphore_wait_for(ptr %semaphore, i64 %microseconds) nounwind alwaysinline {
  %outcome = call i32 @PyThread_acquire_lock_timed(ptr %semaphore, i64 %microseconds, i32 0)
  %posted = icmp eq i32 %outcome, 1
  ret i1 %posted
}
