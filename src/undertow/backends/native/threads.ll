; The thread pool. It serves one job at a time, and its caller works too, in seat 0.
;
; Note [Seats]
; The caller deals each seat a contiguous share of the tasks, the same for the same count, so that
; a core meets the data that it touched last time. A thread runs its own share from the front, then
; steals from the backs of the others. A worker's state moves like this:
;
;   IDLE or ASLEEP -> POSTED     the caller offers the job, and wakes a sleeper
;   POSTED -> WORKING            the worker accepts
;   POSTED -> IDLE               the caller withdraws the offer, having run out of tasks
;   WORKING -> AWAITED           the caller goes to sleep on @finished
;   WORKING or AWAITED -> IDLE   the worker is done, and wakes the caller if need be
;   IDLE -> ASLEEP               the worker tires of spinning
;
; Only a worker that has accepted touches the job or the shares. So the job can live on the caller's
; stack, and a worker that is slow to wake, or has no core, delays nobody.

%Job = type { ptr, ptr, ptr, i64 }  ; ctx, fn, env, seats in use

%Seat = type {
  i64,        ; 0 state
  ptr,        ; 1 the job on offer
  i64,        ; 2 first task of the share
  i64,        ; 3 end of the share, less the tasks stolen
  i64,        ; 4 tasks that nobody has claimed; may go below 0
  ptr,        ; 5 a lock, held but for the moment of waking the worker
  [10 x i64]  ; padding to 128 bytes, the largest cache line
}

@seats = internal global [$MAX_THREADS x %Seat] zeroinitializer, align 128
@busy = internal global i64 0, align 128  ; whoever sets it owns the pool and the next two
@workers = internal global i64 0
@finished = internal global ptr null      ; a lock, held but for the moment of waking the caller

declare i32 @PyThread_acquire_lock(ptr, i32)
declare i32 @PyThread_acquire_lock_timed(ptr, i64, i32)
declare ptr @PyThread_allocate_lock()
declare void @PyThread_release_lock(ptr)
declare i32 @pthread_attr_destroy(ptr)
declare i32 @pthread_attr_init(ptr)
declare i32 @pthread_attr_setstacksize(ptr, i64)
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @sched_yield()

; Runs `i32 fn(ctx, env, task)` for each task in [0, count), and returns when all have ended.
; None starts after a failure. A caller that finds the pool busy runs its tasks alone, in order.
define i32 @ut_run_tasks(ptr %ctx, ptr %fn, ptr %env, i64 %count) nounwind {
  %job = alloca %Job, align 64
  %job.0 = insertvalue %Job zeroinitializer, ptr %ctx, 0
  %job.1 = insertvalue %Job %job.0, ptr %fn, 1
  %job.2 = insertvalue %Job %job.1, ptr %env, 2
  store %Job %job.2, ptr %job
  %threads.at = getelementptr %Launch, ptr %ctx, i32 0, i32 3
  %threads = load i64, ptr %threads.at
  %useful = call i64 @llvm.smin.i64(i64 %threads, i64 %count)
  %wanted = call i64 @llvm.smin.i64(i64 %useful, i64 $MAX_THREADS)
  %several = icmp sgt i64 %wanted, 1
  br i1 %several, label %ask, label %alone
ask:
  %exchange = cmpxchg ptr @busy, i64 0, i64 1 acquire monotonic
  %ours = extractvalue { i64, i1 } %exchange, 1
  br i1 %ours, label %together, label %alone
together:
  %seats = call i64 @hire(i64 %wanted)
  %seats.at = getelementptr %Job, ptr %job, i32 0, i32 3
  store i64 %seats, ptr %seats.at
  call void @deal(i64 %count, i64 %seats)
  call void @for_workers(ptr @offer, ptr %job, i64 %seats)
  call void @work(ptr %job, i64 0)
  call void @for_workers(ptr @withdraw, ptr %job, i64 %seats)
  call void @for_workers(ptr @await, ptr %job, i64 %seats)
  store atomic i64 0, ptr @busy release, align 8
  call i32 @ut_poll(ptr %ctx)  ; a fork empties the shares, which must not pass for success
  br label %done
alone:
  %task = phi i64 [ 0, %0 ], [ 0, %ask ], [ %next, %run ]
  %more = icmp slt i64 %task, %count
  br i1 %more, label %run, label %done
run:
  %next = add i64 %task, 1
  %go_on = call i1 @run_task(ptr %job, i64 %task)
  br i1 %go_on, label %alone, label %done
done:
  %status = call i32 @status(ptr %ctx)
  ret i32 %status
}

; Says whether to go on. It polls, since many short tasks make a long launch too.
define internal i1 @run_task(ptr %job.at, i64 %task) nounwind {
  %job = load %Job, ptr %job.at
  %ctx = extractvalue %Job %job, 0
  %before = call i32 @ut_poll(ptr %ctx)
  %sound = icmp eq i32 %before, 0
  br i1 %sound, label %run, label %stop
run:
  %fn = extractvalue %Job %job, 1
  %env = extractvalue %Job %job, 2
  %status = call i32 %fn(ptr %ctx, ptr %env, i64 %task)
  %succeeded = icmp eq i32 %status, 0
  br i1 %succeeded, label %go_on, label %failed
go_on:
  ret i1 true
failed:
  call i1 @stop(ptr %ctx, i32 %status)
  br label %stop
stop:
  ret i1 false
}

; Runs tasks until every share is empty, starting with that of seat `own`.
define internal void @work(ptr %job, i64 %own) nounwind noinline {
  %seats.at = getelementptr %Job, ptr %job, i32 0, i32 3
  %seats = load i64, ptr %seats.at
  %first.at = getelementptr %Seat, ptr @seats, i64 %own, i32 2
  %first = load i64, ptr %first.at
  br label %claim_own
claim_own:
  %task = phi i64 [ %first, %0 ], [ %next, %run_own ]
  %claimed = call i1 @claim(i64 %own)
  br i1 %claimed, label %run_own, label %next_victim
run_own:
  %next = add i64 %task, 1
  %go_on = call i1 @run_task(ptr %job, i64 %task)
  br i1 %go_on, label %claim_own, label %done
next_victim:
  %previous = phi i64 [ %own, %claim_own ], [ %victim, %claim_other ]
  %following = add i64 %previous, 1
  %wraps = icmp eq i64 %following, %seats
  %victim = select i1 %wraps, i64 0, i64 %following
  %all_seen = icmp eq i64 %victim, %own
  br i1 %all_seen, label %done, label %claim_other
claim_other:
  %stole = call i1 @claim(i64 %victim)
  br i1 %stole, label %run_other, label %next_victim
run_other:
  %end.at = getelementptr %Seat, ptr @seats, i64 %victim, i32 3
  %end = atomicrmw sub ptr %end.at, i64 1 monotonic
  %last = sub i64 %end, 1
  %steal_on = call i1 @run_task(ptr %job, i64 %last)
  br i1 %steal_on, label %claim_other, label %done
done:
  ret void
}

; Wins the right to one task of a share. No more are granted than it has, so its ends never cross.
define internal i1 @claim(i64 %seat) nounwind {
  %unclaimed.at = getelementptr %Seat, ptr @seats, i64 %seat, i32 4
  %seen = load atomic i64, ptr %unclaimed.at monotonic, align 8
  %any = icmp sgt i64 %seen, 0
  br i1 %any, label %take, label %empty
take:
  %unclaimed = atomicrmw sub ptr %unclaimed.at, i64 1 monotonic
  %won = icmp sgt i64 %unclaimed, 0
  ret i1 %won
empty:
  ret i1 false
}

define internal void @deal(i64 %count, i64 %seats) nounwind {
  %each = udiv i64 %count, %seats
  %extra = urem i64 %count, %seats
  br label %share
share:
  %seat = phi i64 [ 0, %0 ], [ %next, %share ]
  %first = phi i64 [ 0, %0 ], [ %end, %share ]
  %longer = icmp ult i64 %seat, %extra
  %one_more = zext i1 %longer to i64
  %size = add i64 %each, %one_more
  %end = add i64 %first, %size
  %first.at = getelementptr %Seat, ptr @seats, i64 %seat, i32 2
  store i64 %first, ptr %first.at
  %end.at = getelementptr %Seat, ptr @seats, i64 %seat, i32 3
  store i64 %end, ptr %end.at
  %unclaimed.at = getelementptr %Seat, ptr @seats, i64 %seat, i32 4
  store i64 %size, ptr %unclaimed.at
  %next = add i64 %seat, 1
  %more = icmp ult i64 %next, %seats
  br i1 %more, label %share, label %done
done:
  ret void
}

; Calls `action(seat, job)` for each seat in use but the caller's.
define internal void @for_workers(ptr %action, ptr %job, i64 %seats) nounwind alwaysinline {
  br label %test
test:
  %number = phi i64 [ 1, %0 ], [ %next, %act ]
  %more = icmp ult i64 %number, %seats
  br i1 %more, label %act, label %done
act:
  %seat = getelementptr %Seat, ptr @seats, i64 %number
  call void %action(ptr %seat, ptr %job)
  %next = add i64 %number, 1
  br label %test
done:
  ret void
}

define internal void @offer(ptr %seat, ptr %job) nounwind {
  %job.at = getelementptr %Seat, ptr %seat, i32 0, i32 1
  store ptr %job, ptr %job.at
  %state = atomicrmw xchg ptr %seat, i64 $POSTED acq_rel
  %asleep = icmp eq i64 %state, $ASLEEP
  br i1 %asleep, label %wake, label %done
wake:
  %lock.at = getelementptr %Seat, ptr %seat, i32 0, i32 5
  %lock = load ptr, ptr %lock.at
  call void @PyThread_release_lock(ptr %lock)
  br label %done
done:
  ret void
}

define internal void @withdraw(ptr %seat, ptr %job) nounwind {
  call i1 @move(ptr %seat, i64 $POSTED, i64 $IDLE)
  ret void
}

; Waits until a worker has left the job, and meanwhile keeps Ctrl-C working.
define internal void @await(ptr %seat, ptr %job) nounwind {
  call i1 @spin_while(ptr %seat, i64 $WORKING)
  %slow = call i1 @move(ptr %seat, i64 $WORKING, i64 $AWAITED)
  br i1 %slow, label %poll, label %done
poll:
  %ctx = load ptr, ptr %job
  call i32 @ut_poll(ptr %ctx)
  %forked = call i1 @forked(ptr %ctx)
  br i1 %forked, label %done, label %sleep
sleep:
  %finished = load ptr, ptr @finished
  %outcome = call i32 @PyThread_acquire_lock_timed(ptr %finished, i64 $POLL_US, i32 0)
  %woken = icmp eq i32 %outcome, 1
  br i1 %woken, label %done, label %poll
done:
  ret void
}

; A worker's whole life. It is no Python thread, and simply ends with the process.
define internal ptr @serve(ptr %number.ptr) nounwind {
  %number = ptrtoint ptr %number.ptr to i64
  %seat = getelementptr %Seat, ptr @seats, i64 %number
  br label %wait
wait:
  %changed = call i1 @spin_while(ptr %seat, i64 $IDLE)
  br i1 %changed, label %accept, label %tire
tire:
  %asleep = call i1 @move(ptr %seat, i64 $IDLE, i64 $ASLEEP)
  br i1 %asleep, label %sleep, label %wait
sleep:
  %lock.at = getelementptr %Seat, ptr %seat, i32 0, i32 5
  %lock = load ptr, ptr %lock.at
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %wait
accept:
  %accepted = call i1 @move(ptr %seat, i64 $POSTED, i64 $WORKING)
  br i1 %accepted, label %work, label %wait
work:
  %job.at = getelementptr %Seat, ptr %seat, i32 0, i32 1
  %job = load ptr, ptr %job.at
  call void @work(ptr %job, i64 %number)
  %state = atomicrmw xchg ptr %seat, i64 $IDLE acq_rel
  %awaited = icmp eq i64 %state, $AWAITED
  br i1 %awaited, label %wake_caller, label %wait
wake_caller:
  %finished = load ptr, ptr @finished
  call void @PyThread_release_lock(ptr %finished)
  br label %wait
}

define internal i1 @move(ptr %seat, i64 %from, i64 %to) nounwind {
  %exchange = cmpxchg ptr %seat, i64 %from, i64 %to acq_rel acquire
  %moved = extractvalue { i64, i1 } %exchange, 1
  ret i1 %moved
}

; Says whether the seat left `state` before it was time to sleep.
define internal i1 @spin_while(ptr %seat, i64 %state) nounwind noinline {
  %start = call i64 @now()
  br label %look
look:
  %seen = load atomic i64, ptr %seat monotonic, align 8
  %same = icmp eq i64 %seen, %state
  br i1 %same, label %pause, label %changed
pause:
  call void $PAUSE
  %now = call i64 @now()
  %waited = sub i64 %now, %start
  %briefly = icmp slt i64 %waited, $YIELD_AFTER_NS
  br i1 %briefly, label %look, label %linger
linger:
  %patient = icmp slt i64 %waited, $SLEEP_AFTER_NS
  br i1 %patient, label %yield, label %tired
yield:
  call i32 @sched_yield()
  br label %look
changed:
  ret i1 true
tired:
  ret i1 false
}

; Starts workers until `wanted` seats are filled or the system refuses. Returns how many are.
define internal i64 @hire(i64 %wanted) nounwind {
  br label %count
count:
  %workers = load i64, ptr @workers
  %filled = add i64 %workers, 1
  %enough = icmp sge i64 %filled, %wanted
  br i1 %enough, label %all, label %start
start:
  %started = call i1 @start_worker(i64 %filled)
  br i1 %started, label %hired, label %fewer
hired:
  store i64 %filled, ptr @workers
  br label %count
all:
  ret i64 %wanted
fewer:
  ret i64 %filled
}

define internal i1 @start_worker(i64 %number) nounwind noinline {
  %attributes = alloca [32 x i64], align 16  ; room for any system's pthread_attr_t
  %thread = alloca i64
  %seat = getelementptr %Seat, ptr @seats, i64 %number
  store i64 $IDLE, ptr %seat
  %lock.at = getelementptr %Seat, ptr %seat, i32 0, i32 5
  %own_lock = call i1 @provide_lock(ptr %lock.at)
  %callers_lock = call i1 @provide_lock(ptr @finished)
  %both = and i1 %own_lock, %callers_lock
  br i1 %both, label %create, label %refused
create:
  call i32 @pthread_attr_init(ptr %attributes)
  call i32 @pthread_attr_setstacksize(ptr %attributes, i64 $STACK_BYTES)
  %argument = inttoptr i64 %number to ptr
  %error = call i32 @pthread_create(ptr %thread, ptr %attributes, ptr @serve, ptr %argument)
  call i32 @pthread_attr_destroy(ptr %attributes)
  %started = icmp eq i32 %error, 0
  ret i1 %started
refused:
  ret i1 false
}

; Puts a held lock at `place` if none is there, and says whether one now is.
define internal i1 @provide_lock(ptr %place) nounwind noinline {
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

; After a fork the locks may be in any state, so they are abandoned, not freed.
define internal void @forget_workers() nounwind {
  %workers = load i64, ptr @workers
  %touched = add i64 %workers, 2  ; the caller's seat, and one that was being filled
  %seats = call i64 @llvm.smin.i64(i64 %touched, i64 $MAX_THREADS)
  %size = mul i64 %seats, 128
  call void @llvm.memset.p0.i64(ptr @seats, i8 0, i64 %size, i1 false)
  store i64 0, ptr @workers
  store ptr null, ptr @finished
  store i64 0, ptr @busy
  ret void
}
