; A kernel that makes the launches in a table. `table.py` describes the table.

%Arguments = type { ptr, i64, ptr, ptr }  ; first row, number of rows, bases, times or null
%Header = type { ptr, i64, i64 }          ; callee, words in the block, relocations

declare i32 @ut_call(ptr, i32, ptr, ptr)
declare i64 @ut_now()

define i32 @run_table(ptr %ctx, ptr %arguments) nounwind {
start:
  %fields = load %Arguments, ptr %arguments, align 1
  %first = extractvalue %Arguments %fields, 0
  %count = extractvalue %Arguments %fields, 1
  %bases = extractvalue %Arguments %fields, 2
  %times = extractvalue %Arguments %fields, 3
  %is_timed = icmp ne ptr %times, null
  br label %next
next:
  %done = phi i64 [ 0, %start ], [ %more, %run ]
  %row = phi ptr [ %first, %start ], [ %following, %run ]
  br i1 %is_timed, label %time, label %test
time:
  %time.at = getelementptr i64, ptr %times, i64 %done
  %now = call i64 @ut_now()
  store i64 %now, ptr %time.at
  br label %test
test:
  %is_finished = icmp eq i64 %done, %count
  br i1 %is_finished, label %finish, label %run
run:
  %outcome = call { i32, ptr } @run_row(ptr %ctx, ptr %row, ptr %bases)
  %status = extractvalue { i32, ptr } %outcome, 0
  %following = extractvalue { i32, ptr } %outcome, 1
  %more = add i64 %done, 1
  %has_failed = icmp ne i32 %status, 0
  br i1 %has_failed, label %fail, label %next
fail:
  ret i32 %status
finish:
  ret i32 0
}

; Returns the status of the launch, and the next row.
define internal { i32, ptr } @run_row(ptr %ctx, ptr %row, ptr %bases) nounwind noinline {
start:
  %header = load %Header, ptr %row
  %callee = extractvalue %Header %header, 0
  %words = extractvalue %Header %header, 1
  %count = extractvalue %Header %header, 2
  %template = getelementptr %Header, ptr %row, i64 1
  %pairs = getelementptr i64, ptr %template, i64 %words
  %block = alloca i64, i64 %words, align 16
  %bytes = shl i64 %words, 3
  call void @llvm.memcpy.p0.p0.i64(ptr %block, ptr %template, i64 %bytes, i1 false)
  br label %test
test:
  %k = phi i64 [ 0, %start ], [ %more, %relocate ]
  %pair = getelementptr [2 x i64], ptr %pairs, i64 %k
  %is_ready = icmp eq i64 %k, %count
  br i1 %is_ready, label %run, label %relocate
relocate:
  %both = load [2 x i64], ptr %pair
  %position = extractvalue [2 x i64] %both, 0
  %number = extractvalue [2 x i64] %both, 1
  %word.at = getelementptr i64, ptr %block, i64 %position
  %offset = load i64, ptr %word.at
  %base.at = getelementptr i64, ptr %bases, i64 %number
  %base = load i64, ptr %base.at
  %address = add i64 %base, %offset
  store i64 %address, ptr %word.at
  %more = add i64 %k, 1
  br label %test
run:
  %status = call i32 @ut_call(ptr %ctx, i32 0, ptr %callee, ptr %block)
  %half = insertvalue { i32, ptr } poison, i32 %status, 0
  %outcome = insertvalue { i32, ptr } %half, ptr %pair, 1
  ret { i32, ptr } %outcome
}
