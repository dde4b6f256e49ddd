; Memory for scratch arrays and tapes.
;
; Note [Block pools]
; A block's capacity is a power of two, and pages that are never touched cost nothing. A released
; block goes into one of several pools, on a free list for its size that is linked through the
; blocks' first words. Each thread starts its search at a pool of its own, so it seldom meets
; another thread and often gets back a block that is still in its cache. A thread skips a locked
; pool and never waits for it. That makes a fork safe: the child loses only the blocks of pools that
; were locked.
;
; While all blocks together exceed the budget, released blocks are freed instead. The pools are
; emptied before a new block would exceed the budget, so sizes that are no longer needed do not
; stay.

%Slot = type { ptr, i64 }                      ; data, capacity
%Pool = type { i64, [63 x ptr] }              ; a lock, and a free list for each log2(capacity)

@pools = internal global [$POOLS x %Pool] zeroinitializer, align 128
@physical = internal global i64 0
@budget = internal global i64 0
@allocated = internal global i64 0, align 128  ; This counts the bytes of all blocks, pooled or not.

define void @ut_configure_memory(i64 %physical, i64 %budget) nounwind {
  store i64 %physical, ptr @physical
  store i64 %budget, ptr @budget
  ret void
}

; Makes room for `bytes` in a slot, which starts zeroed, and keeps its first `keep` bytes. The data
; is aligned to 64 bytes, and 64 more bytes may be touched past the capacity. A failure leaves the
; slot as it was.
define i32 @ut_grow(ptr %ctx, ptr %slot, i64 %bytes, i64 %keep) nounwind {
  %asked = alloca i64
  %old = load %Slot, ptr %slot
  %old.data = extractvalue %Slot %old, 0
  %old.capacity = extractvalue %Slot %old, 1
  %fits = icmp ule i64 %bytes, %old.capacity
  %exists = icmp ne ptr %old.data, null
  %suffices = and i1 %fits, %exists
  br i1 %suffices, label %done, label %check
check:
  %physical = load i64, ptr @physical
  %possible = icmp ule i64 %bytes, %physical  ; Being unsigned, this rejects negative sizes too.
  br i1 %possible, label %obtain, label %refuse
obtain:
  %kept = call i64 @llvm.umin.i64(i64 %keep, i64 %old.capacity)
  %growing = icmp ne i64 %kept, 0
  %new = call %Slot @obtain(i64 %bytes, i1 %growing)
  %new.data = extractvalue %Slot %new, 0
  %failed = icmp eq ptr %new.data, null
  br i1 %failed, label %refuse, label %replace
replace:
  call void @llvm.memcpy.p0.p0.i64(ptr %new.data, ptr %old.data, i64 %kept, i1 false)
  call void @ut_release(ptr %slot)
  store %Slot %new, ptr %slot
  br label %done
done:
  ret i32 0
refuse:
  store i64 %bytes, ptr %asked
  call void @record(ptr %ctx, i32 $NO_MEMORY, i32 0, ptr %asked, i32 1)
  ret i32 $NO_MEMORY
}

; Releases a slot's block, if it has one, and zeroes the slot.
define void @ut_release(ptr %slot) nounwind noinline {
  %no_slot = icmp eq ptr %slot, null
  br i1 %no_slot, label %done, label %empty
empty:
  %block = load %Slot, ptr %slot
  store %Slot zeroinitializer, ptr %slot
  %data = extractvalue %Slot %block, 0
  %capacity = extractvalue %Slot %block, 1
  %no_block = icmp eq ptr %data, null
  br i1 %no_block, label %done, label %test_budget
test_budget:
  %within = call i1 @within_budget(i64 0)
  br i1 %within, label %keep_block, label %discard
keep_block:
  %order = call i64 @llvm.cttz.i64(i64 %capacity, i1 true)
  %pooled = call i1 @add_to_pool(ptr %data, i64 %order)
  br i1 %pooled, label %done, label %discard
discard:
  call void @discard(ptr %data, i64 %capacity)
  br label %done
done:
  ret void
}

; Returns a block of at least `bytes`, whose data is null on failure. A tape that is `growing` will
; probably grow again, so it prefers a pooled block up to 16 times as large, which saves most of the
; copying.
define internal %Slot @obtain(i64 %bytes, i1 %growing) nounwind {
  %least = call i64 @llvm.umax.i64(i64 %bytes, i64 4096)
  %below = sub i64 %least, 1
  %zeros = call i64 @llvm.ctlz.i64(i64 %below, i1 true)
  %needed = sub i64 64, %zeros
  %ahead = select i1 %growing, i64 4, i64 0
  %largest = add i64 %needed, %ahead
  br label %search
search:
  %order = phi i64 [ %largest, %0 ], [ %smaller, %miss ]
  %capacity = shl i64 1, %order
  %data = call ptr @take_pooled(i64 %order)
  %none = icmp eq ptr %data, null
  br i1 %none, label %miss, label %hit
hit:
  %half = insertvalue %Slot poison, ptr %data, 0
  %pooled = insertvalue %Slot %half, i64 %capacity, 1
  ret %Slot %pooled
miss:
  %smaller = sub i64 %order, 1
  %more = icmp ugt i64 %order, %needed
  br i1 %more, label %search, label %allocate
allocate:
  ; A block that is cut to the size of physical memory exceeds the budget, so its irregular size is
  ; never pooled.
  %physical = load i64, ptr @physical
  %granted = call i64 @llvm.umin.i64(i64 %capacity, i64 %physical)
  %new = call %Slot @allocate(i64 %granted)
  ret %Slot %new
}

define internal %Slot @allocate(i64 %capacity) nounwind {
  %within = call i1 @within_budget(i64 %capacity)
  br i1 %within, label %ask, label %make_room
make_room:
  call void @empty_pools()
  br label %ask
ask:
  %size = add i64 %capacity, 64
  %data = call ptr @allocate_aligned(i64 %size)
  %failed = icmp eq ptr %data, null
  br i1 %failed, label %refused, label %count
count:
  atomicrmw add ptr @allocated, i64 %capacity monotonic
  %large = icmp uge i64 %capacity, 4194304
  br i1 %large, label %advise, label %done
advise:
  call void @prefer_huge_pages(ptr %data, i64 %capacity)
  br label %done
done:
  %half = insertvalue %Slot poison, ptr %data, 0
  %block = insertvalue %Slot %half, i64 %capacity, 1
  ret %Slot %block
refused:
  ret %Slot zeroinitializer
}

define internal void @discard(ptr %data, i64 %capacity) nounwind {
  call void @free_aligned(ptr %data)
  atomicrmw sub ptr @allocated, i64 %capacity monotonic
  ret void
}

define internal i1 @within_budget(i64 %more) nounwind {
  %allocated = load atomic i64, ptr @allocated monotonic, align 8
  %total = add i64 %allocated, %more
  %budget = load i64, ptr @budget
  %within = icmp ule i64 %total, %budget
  ret i1 %within
}

; Puts a block into the first pool that is not locked. Returns whether there was one.
define internal i1 @add_to_pool(ptr %data, i64 %order) nounwind {
  %self = call i64 @thread_id()
  br label %try
try:
  %step = phi i64 [ 0, %0 ], [ %next, %pass ]
  %pool = call ptr @pool(i64 %self, i64 %step)
  %locked = call i1 @try_lock(ptr %pool)
  br i1 %locked, label %push, label %pass
push:
  %list = getelementptr %Pool, ptr %pool, i32 0, i32 1, i64 %order
  %rest = load atomic ptr, ptr %list monotonic, align 8
  store ptr %rest, ptr %data
  store atomic ptr %data, ptr %list monotonic, align 8
  store atomic i64 0, ptr %pool release, align 8
  ret i1 true
pass:
  %next = add i64 %step, 1
  %more = icmp ult i64 %next, $POOLS
  br i1 %more, label %try, label %full
full:
  ret i1 false
}

; Returns a pooled block of 2**order bytes, or null.
define internal ptr @take_pooled(i64 %order) nounwind noinline {
  %self = call i64 @thread_id()
  br label %peek
peek:
  %step = phi i64 [ 0, %0 ], [ %next, %pass ]
  %pool = call ptr @pool(i64 %self, i64 %step)
  %list = getelementptr %Pool, ptr %pool, i32 0, i32 1, i64 %order
  %seen = load atomic ptr, ptr %list monotonic, align 8
  %is_empty = icmp eq ptr %seen, null
  br i1 %is_empty, label %pass, label %try
try:
  %locked = call i1 @try_lock(ptr %pool)
  br i1 %locked, label %look, label %pass
look:
  %data = load atomic ptr, ptr %list monotonic, align 8
  %gone = icmp eq ptr %data, null
  br i1 %gone, label %leave, label %pop
pop:
  %rest = load ptr, ptr %data
  store atomic ptr %rest, ptr %list monotonic, align 8
  store atomic i64 0, ptr %pool release, align 8
  ret ptr %data
leave:
  store atomic i64 0, ptr %pool release, align 8
  br label %pass
pass:
  %next = add i64 %step, 1
  %more = icmp ult i64 %next, $POOLS
  br i1 %more, label %peek, label %none
none:
  ret ptr null
}

define internal void @empty_pools() nounwind noinline {
  br label %take
take:
  %order = phi i64 [ 0, %0 ], [ %order, %discard ], [ %next, %advance ]
  %data = call ptr @take_pooled(i64 %order)
  %none = icmp eq ptr %data, null
  br i1 %none, label %advance, label %discard
discard:
  %capacity = shl i64 1, %order
  call void @discard(ptr %data, i64 %capacity)
  br label %take
advance:
  %next = add i64 %order, 1
  %more = icmp ult i64 %next, 63
  br i1 %more, label %take, label %done
done:
  ret void
}

; Returns the pool `step` places after the thread's own, which Fibonacci hashing selects.
define internal ptr @pool(i64 %thread, i64 %step) nounwind {
  %mixed = mul i64 %thread, u0x9E3779B97F4A7C15
  %own = lshr i64 %mixed, 56
  %onward = add i64 %own, %step
  %number = urem i64 %onward, $POOLS
  %pool = getelementptr %Pool, ptr @pools, i64 %number
  ret ptr %pool
}

define internal i1 @try_lock(ptr %pool) nounwind {
  %exchange = cmpxchg ptr %pool, i64 0, i64 1 acquire monotonic
  %locked = extractvalue { i64, i1 } %exchange, 1
  ret i1 %locked
}
