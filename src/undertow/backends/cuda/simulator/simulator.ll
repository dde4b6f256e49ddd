; Runs the blocks of a launch on the CPU. Each thread of a block is a coroutine (see thread.py).
;
; Threads wait at barriers in groups of 2^k neighbours. A group counts its arrivals and never resets
; the count, so its n-th barrier is complete when the count reaches n * 2^k.

%Block = type {
  i64,                          ; 0: whether any thread has got further in this round
  [32 x i64],                   ; 1: shared memory
  [1024 x ptr],                 ; 2: each thread's coroutine, or null once it has ended
  [2048 x i64],                 ; 3: arrivals, by group
  [11 x [2 x [1024 x i64]]]     ; 4: the words of shuffles, by k, parity of the barrier, and thread
}

@sim_block_size = constant i64 ptrtoint (ptr getelementptr (%Block, ptr null, i32 1) to i64)

declare i32 @llvm.cttz.i32(i32, i1)
declare void @llvm.coro.resume(ptr)
declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)

define internal ptr @arrivals(ptr %block, i32 %rank, i32 %width) {
  %leaf = add i32 %rank, 1024
  %group = udiv i32 %leaf, %width
  %place = getelementptr %Block, ptr %block, i32 0, i32 3, i32 %group
  ret ptr %place
}

; Counts an arrival, and returns the count at which the barrier is complete.
define i64 @sim_arrive(ptr %block, i32 %rank, i32 %width) {
  store i64 1, ptr %block
  %place = call ptr @arrivals(ptr %block, i32 %rank, i32 %width)
  %before = load i64, ptr %place
  %after = add i64 %before, 1
  store i64 %after, ptr %place
  %size = zext i32 %width to i64
  %mask = sub i64 %size, 1
  %last = or i64 %before, %mask
  %ticket = add i64 %last, 1
  ret i64 %ticket
}

define i1 @sim_must_wait(ptr %block, i32 %rank, i32 %width, i64 %ticket) {
  %place = call ptr @arrivals(ptr %block, i32 %rank, i32 %width)
  %count = load i64, ptr %place
  %early = icmp ult i64 %count, %ticket
  ret i1 %early
}

; Returns the words for the group's next shuffle. A thread is at most one barrier ahead of the rest.
define ptr @sim_exchange(ptr %block, i32 %rank, i32 %width) {
  %place = call ptr @arrivals(ptr %block, i32 %rank, i32 %width)
  %count = load i32, ptr %place
  %k = call i32 @llvm.cttz.i32(i32 %width, i1 true)
  %barrier = lshr i32 %count, %k
  %parity = and i32 %barrier, 1
  %words = getelementptr %Block, ptr %block, i32 0, i32 4, i32 %k, i32 %parity
  ret ptr %words
}

define ptr @sim_shared(ptr %block) {
  %words = getelementptr %Block, ptr %block, i32 0, i32 1
  ret ptr %words
}

define void @sim_suspended(ptr %block, i32 %rank, ptr %handle) {
  store i64 1, ptr %block
  %place = getelementptr %Block, ptr %block, i32 0, i32 2, i32 %rank
  store ptr %handle, ptr %place
  ret void
}

; Returns true if the block ended, and false if its threads are deadlocked. Odd blocks run their
; threads from last to first, so that a missing barrier shows in either order.
define i1 @sim_run_block(ptr %kernel, ptr %params, ptr %block, i32 %number, i32 %size) {
entry:
  %handles = getelementptr %Block, ptr %block, i32 0, i32 2
  ; This clears the arrivals too.
  call void @llvm.memset.p0.i64(ptr %handles, i8 0, i64 24576, i1 false)
  %odd = trunc i32 %number to i1
  %top = sub i32 %size, 1
  %flip = select i1 %odd, i32 %top, i32 0
  br label %start

start:
  %k = phi i32 [0, %entry], [%k.next, %start]
  %rank = xor i32 %k, %flip
  call void %kernel(ptr %params, ptr %block, i32 %number, i32 %rank)
  %k.next = add i32 %k, 1
  %more = icmp ult i32 %k.next, %size
  br i1 %more, label %start, label %round

round:
  store i64 0, ptr %block
  br label %visit

visit:
  %j = phi i32 [0, %round], [%j.next, %visited]
  %waiting = phi i1 [false, %round], [%waiting.next, %visited]
  %whose = xor i32 %j, %flip
  %place = getelementptr ptr, ptr %handles, i32 %whose
  %handle = load ptr, ptr %place
  %live = icmp ne ptr %handle, null
  br i1 %live, label %resume, label %visited

resume:
  call void @llvm.coro.resume(ptr %handle)
  br label %visited

visited:
  %waiting.next = or i1 %waiting, %live
  %j.next = add i32 %j, 1
  %others = icmp ult i32 %j.next, %size
  br i1 %others, label %visit, label %review

review:
  %progress = load i64, ptr %block
  %moved = icmp ne i64 %progress, 0
  br i1 %moved, label %round, label %done

done:
  %ended = xor i1 %waiting.next, true
  ret i1 %ended
}
