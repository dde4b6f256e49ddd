; The handler of XLA's typed FFI: it makes the launches in a table, which is its first argument.
;
; The table is of 64-bit words: the number of launches, and then for each a %Header, the argument
; block, and pairs (a word of the block, the buffer whose address is to be added to it). Buffers
; are numbered through the arguments and then the results. The structs are those of XLA's c_api.h.

%Header = type { ptr, ptr, i64, i64, i64 }  ; entry, kernel, threads, words, pairs
%List = type { i64, ptr, i64, ptr, ptr }    ; 2 size, 4 items
%Frame = type { i64, ptr, ptr, ptr, i32, %List, %List }  ; 1 extension, 2 api, 5 args, 6 rets
%Buffer = type { i64, ptr, i32, ptr }       ; 3 data
%Extension = type { i64, i32, ptr, ptr }    ; 1 type, 3 metadata
%Metadata = type { i64, i64, ptr, i32, i32, i32 }  ; 3 major, 4 minor, 5 traits
%Api = type { i64, ptr, i64, ptr, i32, i32, ptr, ptr }  ; 7 XLA_FFI_Error_Create
%Error = type { i64, ptr, ptr, i32 }        ; size, extension, message, code

declare ptr @ut_launch_natively(ptr, ptr, ptr, i64)
declare void @describe(ptr, ptr, i64)

define ptr @handle(ptr %frame) nounwind {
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
  store [3 x i32] [i32 0, i32 1, i32 0], ptr %version.at  ; version 0.1, and no traits
  ret ptr null
start:
  %table = call ptr @buffer(ptr %frame, i64 0)
  %count = load i64, ptr %table
  %first = getelementptr i64, ptr %table, i64 1
  br label %test
test:
  %done = phi i64 [ 0, %start ], [ %more, %advance ]
  %header = phi ptr [ %first, %start ], [ %following, %advance ]
  %is_finished = icmp eq i64 %done, %count
  br i1 %is_finished, label %finish, label %run
run:
  %outcome = call { ptr, ptr } @launch(ptr %frame, ptr %header)
  %exception = extractvalue { ptr, ptr } %outcome, 0
  %has_failed = icmp ne ptr %exception, null
  br i1 %has_failed, label %fail, label %advance
advance:
  %following = extractvalue { ptr, ptr } %outcome, 1
  %more = add i64 %done, 1
  br label %test
fail:
  %error = call ptr @error(ptr %frame, ptr %exception)
  ret ptr %error
finish:
  ret ptr null
}

; Returns the exception, if any, and the next header.
define internal { ptr, ptr } @launch(ptr %frame, ptr %header) nounwind noinline {
start:
  %fields = load %Header, ptr %header
  %words = extractvalue %Header %fields, 3
  %count = extractvalue %Header %fields, 4
  %template = getelementptr %Header, ptr %header, i64 1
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
  %word = getelementptr i64, ptr %block, i64 %position
  %offset = load i64, ptr %word
  %base = call ptr @buffer(ptr %frame, i64 %number)
  %address = getelementptr i8, ptr %base, i64 %offset
  store ptr %address, ptr %word
  %more = add i64 %k, 1
  br label %test
run:
  %entry = extractvalue %Header %fields, 0
  %kernel = extractvalue %Header %fields, 1
  %threads = extractvalue %Header %fields, 2
  %exception = call ptr @ut_launch_natively(ptr %entry, ptr %kernel, ptr %block, i64 %threads)
  %half = insertvalue { ptr, ptr } poison, ptr %exception, 0
  %outcome = insertvalue { ptr, ptr } %half, ptr %pair, 1
  ret { ptr, ptr } %outcome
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
