; Functions that the host's part of every kernel calls. A status is 0, a CUresult, or a value of
; `device.Status`.

; This mirrors `device.Context`.
%Context = type {
  ptr,  ; 0: the CUDA context
  ptr,  ; 1: the stream
  ptr,  ; 2: the memory pool
  i64,  ; 3: the workspace, which serves the scratch of one kernel after another
  i64,  ; 4: its size
  i64,  ; 5: how much of it the running kernel and its callers have taken
  i64,  ; 6: the size of the last allocation
  i64,  ; 7: the flag with which a thread claims the failure record
  i64   ; 8: the failure record
}

declare i32 @cuMemAllocFromPoolAsync(ptr, i64, ptr, ptr)
declare i32 @ut_release_unused()
declare i32 @cuMemFreeAsync(i64, ptr)
declare i32 @cuMemcpyDtoDAsync(i64, i64, i64, ptr)

define internal i64 @field(ptr %ctx, i32 %number) alwaysinline {
  %place = getelementptr i64, ptr %ctx, i32 %number
  %value = load i64, ptr %place
  ret i64 %value
}

define internal ptr @stream(ptr %ctx) alwaysinline {
  %place = getelementptr %Context, ptr %ctx, i32 0, i32 1
  %stream = load ptr, ptr %place
  ret ptr %stream
}

; Frees the memory at an address, unless the address is 0 or lies in the workspace.
define internal void @release(ptr %ctx, i64 %address) noinline {
entry:
  %workspace = call i64 @field(ptr %ctx, i32 3)
  %size = call i64 @field(ptr %ctx, i32 4)
  %offset = sub i64 %address, %workspace
  %borrowed = icmp ult i64 %offset, %size
  %none = icmp eq i64 %address, 0
  %keep = or i1 %borrowed, %none
  br i1 %keep, label %done, label %free

free:
  %stream = call ptr @stream(ptr %ctx)
  call i32 @cuMemFreeAsync(i64 %address, ptr %stream)
  br label %done

done:
  ret void
}

; Stores the address of new memory at `result`. If the device is full, it releases the blocks that
; Python keeps for reuse and tries once more.
define internal i32 @allocate(ptr %ctx, ptr %result, i64 %size) noinline {
entry:
  %pool.place = getelementptr %Context, ptr %ctx, i32 0, i32 2
  %pool = load ptr, ptr %pool.place
  %stream = call ptr @stream(ptr %ctx)
  %first = call i32 @cuMemAllocFromPoolAsync(ptr %result, i64 %size, ptr %pool, ptr %stream)
  %is_full = icmp eq i32 %first, 2  ; This is CUDA_ERROR_OUT_OF_MEMORY.
  br i1 %is_full, label %make_room, label %done

make_room:
  %released = call i32 @ut_release_unused()
  %succeeded = icmp eq i32 %released, 0
  br i1 %succeeded, label %retry, label %done

retry:
  %second = call i32 @cuMemAllocFromPoolAsync(ptr %result, i64 %size, ptr %pool, ptr %stream)
  br label %done

done:
  %status = phi i32 [%first, %entry], [%released, %make_room], [%second, %retry]
  ret i32 %status
}

; Makes room for `bytes` in a slot, which is an address and a capacity. With `keep`, the contents
; are preserved.
define internal i32 @grow(ptr %ctx, ptr %slot, i64 %bytes, i1 %keep) noinline {
entry:
  %new = alloca i64
  %old = load i64, ptr %slot
  %capacity.place = getelementptr i64, ptr %slot, i32 1
  %capacity = load i64, ptr %capacity.place
  %enough = icmp ule i64 %bytes, %capacity
  br i1 %enough, label %unchanged, label %choose

choose:
  %twice = shl i64 %capacity, 1
  %less = icmp ult i64 %bytes, %twice
  %wanted = select i1 %less, i64 %twice, i64 %bytes
  %padded = add i64 %wanted, 255
  %size = and i64 %padded, -256
  %asked = getelementptr %Context, ptr %ctx, i32 0, i32 6
  store i64 %bytes, ptr %asked
  %stream = call ptr @stream(ptr %ctx)
  %used.place = getelementptr %Context, ptr %ctx, i32 0, i32 5
  %used = load i64, ptr %used.place
  %end = add i64 %used, %size
  %limit = call i64 @field(ptr %ctx, i32 4)
  %fits = icmp ule i64 %end, %limit
  br i1 %fits, label %borrow, label %allocate

borrow:
  %workspace = call i64 @field(ptr %ctx, i32 3)
  %part = add i64 %workspace, %used
  store i64 %part, ptr %new
  store i64 %end, ptr %used.place
  br label %move

allocate:
  %refusal = call i32 @allocate(ptr %ctx, ptr %new, i64 %size)
  %got = icmp eq i32 %refusal, 0
  br i1 %got, label %move, label %refused

move:
  %address = load i64, ptr %new
  store i64 %address, ptr %slot
  store i64 %size, ptr %capacity.place
  %some = icmp ne i64 %capacity, 0
  %needed = and i1 %some, %keep
  br i1 %needed, label %copy, label %moved

copy:
  %copied = call i32 @cuMemcpyDtoDAsync(i64 %address, i64 %old, i64 %capacity, ptr %stream)
  br label %moved

moved:
  %status = phi i32 [0, %move], [%copied, %copy]
  call void @release(ptr %ctx, i64 %old)
  ret i32 %status

refused:
  ret i32 %refusal

unchanged:
  ret i32 0
}
