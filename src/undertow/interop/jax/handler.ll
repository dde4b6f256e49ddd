; The handlers of XLA's typed FFI. On the CPU, the first argument is what `Table.export` returns, and
; the other arguments and then the results are that table's base addresses. On a GPU, Python does the
; work. The structs after %Header are those of XLA's c_api.h.

%Header = type { ptr, ptr, i64, i64 }       ; entry, kernel, threads, number of rows
%List = type { i64, ptr, i64, ptr, ptr }    ; 2 size, 4 items
%Frame = type { i64, ptr, ptr, ptr, i32, %List, %List }  ; 1 extension, 2 api, 5 args, 6 rets
%Buffer = type { i64, ptr, i32, ptr }       ; 3 data
%Extension = type { i64, i32, ptr, ptr }    ; 1 type, 3 metadata
%Metadata = type { i64, i64, ptr, i32, i32, i32 }  ; 3 major, 4 minor, 5 traits
%Api = type { i64, ptr, i64, ptr, i32, i32, ptr, ptr }  ; 7 XLA_FFI_Error_Create
%Error = type { i64, ptr, ptr, i32 }        ; size, extension, message, code

declare ptr @ut_launch_natively(ptr, ptr, ptr, i64)
declare void @describe(ptr, ptr, i64)
declare ptr @run_on_gpu(ptr)

define ptr @handle_on_cpu(ptr %frame) nounwind {
  %error = call ptr @handle(ptr %frame, ptr @run)
  ret ptr %error
}

define ptr @handle_on_gpu(ptr %frame) nounwind {
  %error = call ptr @handle(ptr %frame, ptr @run_on_gpu)
  ret ptr %error
}

define internal ptr @handle(ptr %frame, ptr %run) nounwind {
  %extension.at = getelementptr %Frame, ptr %frame, i32 0, i32 1
  %extension = load ptr, ptr %extension.at
  %is_extended = icmp ne ptr %extension, null
  br i1 %is_extended, label %extended, label %start
extended:
  %type.at = getelementptr %Extension, ptr %extension, i32 0, i32 1
  %type = load i32, ptr %type.at
  %is_query = icmp eq i32 %type, 1
  br i1 %is_query, label %answer, label %start
answer:
  %metadata.at = getelementptr %Extension, ptr %extension, i32 0, i32 3
  %metadata = load ptr, ptr %metadata.at
  %version.at = getelementptr %Metadata, ptr %metadata, i32 0, i32 3
  store [3 x i32] [i32 0, i32 3, i32 0], ptr %version.at  ; version 0.3, and no traits
  ret ptr null
start:
  %exception = call ptr %run(ptr %frame)
  %has_failed = icmp ne ptr %exception, null
  br i1 %has_failed, label %fail, label %finish
fail:
  %error = call ptr @error(ptr %frame, ptr %exception)
  ret ptr %error
finish:
  ret ptr null
}

; Returns the exception, if any.
define internal ptr @run(ptr %frame) nounwind noinline {
start:
  %arguments.at = getelementptr %Frame, ptr %frame, i32 0, i32 5, i32 2
  %arguments = load i64, ptr %arguments.at
  %results.at = getelementptr %Frame, ptr %frame, i32 0, i32 6, i32 2
  %results = load i64, ptr %results.at
  %count = add i64 %arguments, %results
  %buffers = alloca ptr, i64 %count
  br label %gather
gather:
  %k = phi i64 [ 0, %start ], [ %next, %gather ]
  %buffer = call ptr @buffer(ptr %frame, i64 %k)
  %buffer.at = getelementptr ptr, ptr %buffers, i64 %k
  store ptr %buffer, ptr %buffer.at
  %next = add i64 %k, 1
  %is_finished = icmp eq i64 %next, %count
  br i1 %is_finished, label %launch, label %gather
launch:
  %table = load ptr, ptr %buffers
  %header = load %Header, ptr %table
  %rows = getelementptr %Header, ptr %table, i64 1
  %length = extractvalue %Header %header, 3
  %bases = getelementptr ptr, ptr %buffers, i64 1
  %with.rows = insertvalue { ptr, i64, ptr, ptr } zeroinitializer, ptr %rows, 0
  %with.length = insertvalue { ptr, i64, ptr, ptr } %with.rows, i64 %length, 1
  %fields = insertvalue { ptr, i64, ptr, ptr } %with.length, ptr %bases, 2
  %block = alloca { ptr, i64, ptr, ptr }  ; These are the %Arguments of `table.ll`.
  store { ptr, i64, ptr, ptr } %fields, ptr %block
  %entry = extractvalue %Header %header, 0
  %kernel = extractvalue %Header %header, 1
  %threads = extractvalue %Header %header, 2
  %exception = call ptr @ut_launch_natively(ptr %entry, ptr %kernel, ptr %block, i64 %threads)
  ret ptr %exception
}

define internal ptr @buffer(ptr %frame, i64 %number) nounwind {
  %count.at = getelementptr %Frame, ptr %frame, i32 0, i32 5, i32 2
  %count = load i64, ptr %count.at
  %arguments.at = getelementptr %Frame, ptr %frame, i32 0, i32 5, i32 4
  %results.at = getelementptr %Frame, ptr %frame, i32 0, i32 6, i32 4
  %is_argument = icmp ult i64 %number, %count
  %items.at = select i1 %is_argument, ptr %arguments.at, ptr %results.at
  %items = load ptr, ptr %items.at
  %beyond = sub i64 %number, %count
  %position = select i1 %is_argument, i64 %number, i64 %beyond
  %item.at = getelementptr ptr, ptr %items, i64 %position
  %item = load ptr, ptr %item.at
  %data.at = getelementptr %Buffer, ptr %item, i32 0, i32 3
  %data = load ptr, ptr %data.at
  ret ptr %data
}

; XLA copies the message. 3 is INVALID_ARGUMENT.
define internal ptr @error(ptr %frame, ptr %exception) nounwind noinline {
  %message = alloca [2048 x i8]
  store i8 0, ptr %message
  call void @describe(ptr %exception, ptr %message, i64 2048)
  %fields = insertvalue %Error { i64 28, ptr null, ptr null, i32 3 }, ptr %message, 2
  %arguments = alloca %Error
  store %Error %fields, ptr %arguments
  %api.at = getelementptr %Frame, ptr %frame, i32 0, i32 2
  %api = load ptr, ptr %api.at
  %create.at = getelementptr %Api, ptr %api, i32 0, i32 7
  %create = load ptr, ptr %create.at
  %error = call ptr %create(ptr %arguments)
  ret ptr %error
}
