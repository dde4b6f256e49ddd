; The thread pool. It runs one job at a time, and the calling thread takes part as worker 0.
;
; Note [Work stealing]
; The caller gives each worker a contiguous share of the tasks. The shares depend only on the
; counts, so a core gets the data that it touched last time. A worker runs its own share from the
; front, and then steals from the backs of the others. Its state changes like this:
;
;   IDLE or ASLEEP -> POSTED     the caller offers the job, and wakes a sleeper
;   POSTED -> WORKING            the worker accepts
;   POSTED -> IDLE               the caller withdraws the offer, having run out of tasks
;   WORKING -> AWAITED           the caller goes to sleep on @finished
;   WORKING or AWAITED -> IDLE   the worker is done, and wakes the caller if need be
;   IDLE -> ASLEEP               the worker has spun for too long
;
; Only a worker that has accepted touches the job or the shares. So the job can live on the caller's
; stack, and a worker that is slow to wake, or has no core, delays nobody.
;
; Note [Memory ordering]
; Each change of state is an acquire-release exchange. So a worker that accepts sees the job, its
; share and all that the caller wrote, and a caller that finds it idle, or is woken by it, sees all
; that it wrote. That covers the arrays, so their atomics and the counts of the shares are relaxed.
; A spin only decides when to try an exchange. `@busy` hands the pool from one caller to the next.

%Job = type { ptr, ptr, ptr, i64 }  ; ctx, function, env, number of workers

%Worker = type {
  i64,        ; 0 state
  ptr,        ; 1 the job on offer
  i64,        ; 2 first task of the share
  i64,        ; 3 end of the share, minus the tasks that were stolen
  i64,        ; 4 number of unclaimed tasks, which may fall below 0
  ptr,        ; 5 the semaphore on which the worker sleeps
  [10 x i64]  ; padding to 128 bytes, the largest cache line
}

@workers = internal global [$MAX_THREADS x %Worker] zeroinitializer, align 128
; The thread that sets it owns the pool and the next two variables.
@busy = internal global i64 0, align 128
@thread_count = internal global i64 0
@finished = internal global ptr null      ; The caller sleeps on this semaphore.

; Runs `i32 function(ctx, env, task)` for each task in [0, count), and returns when all have ended.
; No task starts after a failure. A caller that finds the pool busy runs its tasks itself, in order.
define i32 @ut_run_tasks(ptr %ctx, ptr %function, ptr %env, i64 %count) nounwind {
  %job = alloca %Job, align 64
  %job.0 = insertvalue %Job zeroinitializer, ptr %ctx, 0
  %job.1 = insertvalue %Job %job.0, ptr %function, 1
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
  %workers = call i64 @start_workers(i64 %wanted)
  %workers.at = getelementptr %Job, ptr %job, i32 0, i32 3
  store i64 %workers, ptr %workers.at
  call void @assign_shares(i64 %count, i64 %workers)
  call void @for_workers(ptr @offer, ptr %job, i64 %workers)
  call void @work(ptr %job, i64 0)
  call void @for_workers(ptr @withdraw, ptr %job, i64 %workers)
  call void @for_workers(ptr @await, ptr %job, i64 %workers)
  store atomic i64 0, ptr @busy release, align 8
  call i32 @ut_poll(ptr %ctx)  ; A fork empties the shares, which must not look like success.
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

; Runs one task, and returns whether to go on. It polls first, since many short tasks also make a
; long launch.
define internal i1 @run_task(ptr %job.at, i64 %task) nounwind {
  %job = load %Job, ptr %job.at
  %ctx = extractvalue %Job %job, 0
  %before = call i32 @ut_poll(ptr %ctx)
  %no_failure = icmp eq i32 %before, 0
  br i1 %no_failure, label %run, label %stop
run:
  %function = extractvalue %Job %job, 1
  %env = extractvalue %Job %job, 2
  %status = call i32 %function(ptr %ctx, ptr %env, i64 %task)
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

; Runs tasks until every share is empty, starting with the share of worker `own`.
define internal void @work(ptr %job, i64 %own) nounwind noinline {
  %workers.at = getelementptr %Job, ptr %job, i32 0, i32 3
  %workers = load i64, ptr %workers.at
  %first.at = getelementptr %Worker, ptr @workers, i64 %own, i32 2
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
  %wraps = icmp eq i64 %following, %workers
  %victim = select i1 %wraps, i64 0, i64 %following
  %all_seen = icmp eq i64 %victim, %own
  br i1 %all_seen, label %done, label %claim_other
claim_other:
  %stole = call i1 @claim(i64 %victim)
  br i1 %stole, label %run_other, label %next_victim
run_other:
  %end.at = getelementptr %Worker, ptr @workers, i64 %victim, i32 3
  %end = atomicrmw sub ptr %end.at, i64 1 monotonic
  %last = sub i64 %end, 1
  %steal_on = call i1 @run_task(ptr %job, i64 %last)
  br i1 %steal_on, label %claim_other, label %done
done:
  ret void
}

; Tries to claim one task of a share. No more claims succeed than the share has tasks, so its front
; and back never cross.
define internal i1 @claim(i64 %worker) nounwind {
  %unclaimed.at = getelementptr %Worker, ptr @workers, i64 %worker, i32 4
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

define internal void @assign_shares(i64 %count, i64 %workers) nounwind {
  %each = udiv i64 %count, %workers
  %extra = urem i64 %count, %workers
  br label %share
share:
  %worker = phi i64 [ 0, %0 ], [ %next, %share ]
  %first = phi i64 [ 0, %0 ], [ %end, %share ]
  %longer = icmp ult i64 %worker, %extra
  %one_more = zext i1 %longer to i64
  %size = add i64 %each, %one_more
  %end = add i64 %first, %size
  %first.at = getelementptr %Worker, ptr @workers, i64 %worker, i32 2
  store i64 %first, ptr %first.at
  %end.at = getelementptr %Worker, ptr @workers, i64 %worker, i32 3
  store i64 %end, ptr %end.at
  %unclaimed.at = getelementptr %Worker, ptr @workers, i64 %worker, i32 4
  store i64 %size, ptr %unclaimed.at
  %next = add i64 %worker, 1
  %more = icmp ult i64 %next, %workers
  br i1 %more, label %share, label %done
done:
  ret void
}

; Calls `action(worker, job)` for each worker of the job except the caller.
define internal void @for_workers(ptr %action, ptr %job, i64 %workers) nounwind alwaysinline {
  br label %test
test:
  %number = phi i64 [ 1, %0 ], [ %next, %act ]
  %more = icmp ult i64 %number, %workers
  br i1 %more, label %act, label %done
act:
  %worker = getelementptr %Worker, ptr @workers, i64 %number
  call void %action(ptr %worker, ptr %job)
  %next = add i64 %number, 1
  br label %test
done:
  ret void
}

define internal void @offer(ptr %worker, ptr %job) nounwind {
  %job.at = getelementptr %Worker, ptr %worker, i32 0, i32 1
  store ptr %job, ptr %job.at
  %state = atomicrmw xchg ptr %worker, i64 $POSTED acq_rel
  %asleep = icmp eq i64 %state, $ASLEEP
  br i1 %asleep, label %wake, label %done
wake:
  %semaphore.at = getelementptr %Worker, ptr %worker, i32 0, i32 5
  %semaphore = load ptr, ptr %semaphore.at
  call void @semaphore_post(ptr %semaphore)
  br label %done
done:
  ret void
}

define internal void @withdraw(ptr %worker, ptr %job) nounwind {
  call i1 @change_state(ptr %worker, i64 $POSTED, i64 $IDLE)
  ret void
}

; Waits until a worker has left the job, and meanwhile keeps Ctrl-C working.
define internal void @await(ptr %worker, ptr %job) nounwind {
  call i1 @spin_while(ptr %worker, i64 $WORKING)
  %slow = call i1 @change_state(ptr %worker, i64 $WORKING, i64 $AWAITED)
  br i1 %slow, label %poll, label %done
poll:
  %ctx = load ptr, ptr %job
  call i32 @ut_poll(ptr %ctx)
  %forked = call i1 @forked(ptr %ctx)
  br i1 %forked, label %done, label %sleep
sleep:
  %finished = load ptr, ptr @finished
  %woken = call i1 @semaphore_wait_for(ptr %finished, i64 $POLL_US)
  br i1 %woken, label %done, label %poll
done:
  ret void
}

; This is a worker's main loop. A worker is not a Python thread, and it ends with the process.
define internal ptr @worker_main(ptr %number.ptr) nounwind {
  %number = ptrtoint ptr %number.ptr to i64
  %worker = getelementptr %Worker, ptr @workers, i64 %number
  br label %wait
wait:
  %changed = call i1 @spin_while(ptr %worker, i64 $IDLE)
  br i1 %changed, label %accept, label %prepare_to_sleep
prepare_to_sleep:
  %asleep = call i1 @change_state(ptr %worker, i64 $IDLE, i64 $ASLEEP)
  br i1 %asleep, label %sleep, label %wait
sleep:
  %semaphore.at = getelementptr %Worker, ptr %worker, i32 0, i32 5
  %semaphore = load ptr, ptr %semaphore.at
  call void @semaphore_wait(ptr %semaphore)
  br label %wait
accept:
  %accepted = call i1 @change_state(ptr %worker, i64 $POSTED, i64 $WORKING)
  br i1 %accepted, label %work, label %wait
work:
  %job.at = getelementptr %Worker, ptr %worker, i32 0, i32 1
  %job = load ptr, ptr %job.at
  call void @work(ptr %job, i64 %number)
  %state = atomicrmw xchg ptr %worker, i64 $IDLE acq_rel
  %awaited = icmp eq i64 %state, $AWAITED
  br i1 %awaited, label %wake_caller, label %wait
wake_caller:
  %finished = load ptr, ptr @finished
  call void @semaphore_post(ptr %finished)
  br label %wait
}

define internal i1 @change_state(ptr %worker, i64 %from, i64 %to) nounwind {
  %exchange = cmpxchg ptr %worker, i64 %from, i64 %to acq_rel acquire
  %moved = extractvalue { i64, i1 } %exchange, 1
  ret i1 %moved
}

; Spins while the worker is in `state`. Returns whether that changed before it was time to sleep.
define internal i1 @spin_while(ptr %worker, i64 %state) nounwind noinline {
  %start = call i64 @ut_now()
  br label %look
look:
  %seen = load atomic i64, ptr %worker monotonic, align 8
  %same = icmp eq i64 %seen, %state
  br i1 %same, label %pause, label %changed
pause:
  call void $PAUSE
  %now = call i64 @ut_now()
  %waited = sub i64 %now, %start
  %briefly = icmp slt i64 %waited, $YIELD_AFTER_NS
  br i1 %briefly, label %look, label %test_deadline
test_deadline:
  %in_time = icmp slt i64 %waited, $SLEEP_AFTER_NS
  br i1 %in_time, label %yield, label %timed_out
yield:
  call void @yield_core()
  br label %look
changed:
  ret i1 true
timed_out:
  ret i1 false
}

; Starts threads until there are `wanted` workers or the system refuses. Returns how many there are.
define internal i64 @start_workers(i64 %wanted) nounwind {
  br label %count
count:
  %thread_count = load i64, ptr @thread_count
  %available = add i64 %thread_count, 1
  %enough = icmp sge i64 %available, %wanted
  br i1 %enough, label %all, label %start
start:
  %started = call i1 @start_worker(i64 %available)
  br i1 %started, label %added, label %fewer
added:
  store i64 %available, ptr @thread_count
  br label %count
all:
  ret i64 %wanted
fewer:
  ret i64 %available
}

define internal i1 @start_worker(i64 %number) nounwind noinline {
  %worker = getelementptr %Worker, ptr @workers, i64 %number
  store i64 $IDLE, ptr %worker
  %semaphore.at = getelementptr %Worker, ptr %worker, i32 0, i32 5
  %own_semaphore = call i1 @semaphore_create(ptr %semaphore.at)
  %callers_semaphore = call i1 @semaphore_create(ptr @finished)
  %both = and i1 %own_semaphore, %callers_semaphore
  br i1 %both, label %create, label %refused
create:
  %argument = inttoptr i64 %number to ptr
  %started = call i1 @start_thread(ptr @worker_main, ptr %argument)
  ret i1 %started
refused:
  ret i1 false
}

; After a fork the semaphores may be in any state, so they are abandoned without being freed.
define internal void @forget_workers() nounwind {
  %thread_count = load i64, ptr @thread_count
  ; The two are the caller, and a worker that was being started.
  %touched = add i64 %thread_count, 2
  %workers = call i64 @llvm.smin.i64(i64 %touched, i64 $MAX_THREADS)
  %size = mul i64 %workers, 128
  call void @llvm.memset.p0.i64(ptr @workers, i8 0, i64 %size, i1 false)
  store i64 0, ptr @thread_count
  store ptr null, ptr @finished
  store i64 0, ptr @busy
  ret void
}
