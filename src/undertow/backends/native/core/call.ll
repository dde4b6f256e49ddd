; Calls from one compiled kernel to another. `call.py` mirrors both types.

%Callee = type {
  ptr,  ; 0 its first variant, or null
  ptr,  ; 1 a Python function that adds a variant for the block at an address
  i64   ; 2 the number of words in a block
}

%Variant = type {
  ptr,  ; 0 the next variant, or null
  ptr,  ; 1 the kernel
  ptr   ; 2 the tuple of its `Entry`
}

; Fills the block's last word with the thread count, and runs the first variant that accepts it. No
; other thread of the launch is running, so the callee can report through the caller's launch.
define i32 @ut_call(ptr %ctx, i32 %site, ptr %callee, ptr %block) nounwind {
start:
  %words.at = getelementptr %Callee, ptr %callee, i32 0, i32 2
  %words = load i64, ptr %words.at
  %end = getelementptr i64, ptr %block, i64 %words
  %last = getelementptr i64, ptr %end, i64 -1
  %threads.at = getelementptr %Launch, ptr %ctx, i32 0, i32 3
  %threads = load i64, ptr %threads.at
  store i64 %threads, ptr %last
  %entry.at = getelementptr %Launch, ptr %ctx, i32 0, i32 5
  %caller = load ptr, ptr %entry.at
  br label %find
find:
  %link = phi ptr [ %callee, %start ], [ %variant, %run ]
  %variant = call ptr @next_variant(ptr %ctx, ptr %callee, ptr %link, ptr %block)
  %none = icmp eq ptr %variant, null
  br i1 %none, label %not_compiled, label %run
run:
  %own.at = getelementptr %Variant, ptr %variant, i32 0, i32 2
  %own = load ptr, ptr %own.at
  store ptr %own, ptr %entry.at
  %kernel.at = getelementptr %Variant, ptr %variant, i32 0, i32 1
  %kernel = load ptr, ptr %kernel.at
  %returned = call i32 %kernel(ptr %ctx, ptr %block)
  switch i32 %returned, label %failed [ i32 0, label %done  i32 -1, label %find ]
done:
  store ptr %caller, ptr %entry.at
  %status = call i32 @ut_poll(ptr %ctx)
  ret i32 %status
failed:
  call void @add_caller(ptr %ctx, ptr %caller, i32 %site, ptr %variant)
  ret i32 %returned
not_compiled:
  ret i32 $RAISED
}

; Links a new variant to the end of a list. A thread that finds it there also sees its fields.
define void @ut_publish(ptr %link, ptr %variant) nounwind {
  store atomic ptr %variant, ptr %link release, align 8
  ret void
}

; Returns the variant after `link`, which Python compiles if there is none, or null if Python
; raised.
define internal ptr @next_variant(ptr %ctx, ptr %callee, ptr %link, ptr %block) nounwind {
  %known = load atomic ptr, ptr %link acquire, align 8
  %none = icmp eq ptr %known, null
  br i1 %none, label %compile, label %found
found:
  ret ptr %known
compile:
  %new = call ptr @compile_variant(ptr %ctx, ptr %callee, ptr %link, ptr %block)
  ret ptr %new
}

; Attributes a callee's failure to the call, by appending the callee's site and variant to the
; reported values. If they do not fit, the callee's own entry reports the failure, without the line
; of the call.
define internal void @add_caller(ptr %ctx, ptr %caller, i32 %site, ptr %variant) nounwind {
  %status = call i32 @status(ptr %ctx)
  %is_failure = icmp eq i32 %status, $FAILED
  %count.at = getelementptr %Launch, ptr %ctx, i32 0, i32 2
  %count = load i64, ptr %count.at
  %more = add i64 %count, 2
  %fits = icmp ule i64 %more, $MAX_VALUES
  %adds = and i1 %is_failure, %fits
  br i1 %adds, label %add, label %done
add:
  %site.at = getelementptr %Launch, ptr %ctx, i32 0, i32 1
  %inner = load i32, ptr %site.at
  %inner.word = zext i32 %inner to i64
  %first = getelementptr %Launch, ptr %ctx, i32 0, i32 7, i64 %count
  store i64 %inner.word, ptr %first
  %second = getelementptr i64, ptr %first, i64 1
  store ptr %variant, ptr %second
  store i64 %more, ptr %count.at
  store i32 %site, ptr %site.at
  %entry.at = getelementptr %Launch, ptr %ctx, i32 0, i32 5
  store ptr %caller, ptr %entry.at
  br label %done
done:
  ret void
}
