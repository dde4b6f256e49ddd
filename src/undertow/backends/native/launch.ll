; One launch: the call from Python, and all that reports back to Python.
; Only functions of CPython's stable ABI are used, and nothing of its objects' layout.

; Lives on the launching thread's stack. The first failure sets the status, and so wins the right
; to write site, count and values, which are read only once every thread has finished.
%Launch = type {
  i32,                  ; 0 status
  i32,                  ; 1 site
  i64,                  ; 2 count of values
  i64,                  ; 3 most threads
  i64,                  ; 4 @generation at the start
  ptr,                  ; 5 Entry's tuple: address, fail, show, library
  [3 x ptr],            ; 6 a Python exception as PyErr_Fetch gives it, guarded by the GIL
  [$MAX_VALUES x i64]   ; 7 values
}

@main_thread = internal global i64 0  ; the one that Python runs signal handlers on
@generation = internal global i64 0   ; goes up in the child of a fork
@next_poll = internal global i64 0, align 128  ; the main thread's alone

@name = private constant [7 x i8] c"launch\00"
@usage = private constant [32 x i8] c"a launch takes args and threads\00"
@fail_format = private constant [4 x i8] c"iiN\00"
@show_format = private constant [3 x i8] c"iN\00"
; A PyMethodDef; 128 is METH_FASTCALL.
@method = internal global { ptr, ptr, i32, ptr } { ptr @name, ptr @launch, i32 128, ptr null }

@PyExc_TypeError = external global ptr
declare ptr @PyBool_FromLong(i64)
declare ptr @PyBytes_AsString(ptr)
declare ptr @PyBytes_FromStringAndSize(ptr, i64)
declare ptr @PyCFunction_NewEx(ptr, ptr, ptr)
declare i32 @PyErr_CheckSignals()
declare void @PyErr_Clear()
declare void @PyErr_Fetch(ptr, ptr, ptr)
declare void @PyErr_NormalizeException(ptr, ptr, ptr)
declare ptr @PyErr_Occurred()
declare void @PyErr_Restore(ptr, ptr, ptr)
declare void @PyErr_SetString(ptr, ptr)
declare void @PyEval_RestoreThread(ptr)
declare ptr @PyEval_SaveThread()
declare i32 @PyGILState_Ensure()
declare void @PyGILState_Release(i32)
declare i64 @PyLong_AsLongLong(ptr)
declare ptr @PyLong_AsVoidPtr(ptr)
declare ptr @PyObject_CallFunction(ptr, ptr, ...)
declare ptr @PyTuple_GetItem(ptr, i64)
declare void @Py_DecRef(ptr)
declare i32 @clock_gettime(i32, ptr)
declare i64 @pthread_self()

; Called on loading and in the child of each fork, where no other thread has survived.
define void @ut_adopt_process(i64 %main) nounwind {
  store i64 %main, ptr @main_thread
  atomicrmw add ptr @generation, i64 1 monotonic
  call void @forget_workers()
  ret void
}

; Makes the built-in function `launch(args: bytes, threads: int) -> bool` for Entry's tuple.
define ptr @ut_bind(ptr %entry) nounwind {
  %function = call ptr @PyCFunction_NewEx(ptr @method, ptr %entry, ptr null)
  ret ptr %function
}

define internal ptr @launch(ptr %entry, ptr %arguments, i64 %given) nounwind {
  %two = icmp eq i64 %given, 2
  br i1 %two, label %read_block, label %misused
misused:
  %type_error = load ptr, ptr @PyExc_TypeError
  call void @PyErr_SetString(ptr %type_error, ptr @usage)
  br label %raise
read_block:
  %bytes = load ptr, ptr %arguments
  %block = call ptr @PyBytes_AsString(ptr %bytes)
  %no_block = icmp eq ptr %block, null
  br i1 %no_block, label %raise, label %read_threads
read_threads:
  %second.at = getelementptr ptr, ptr %arguments, i64 1
  %second = load ptr, ptr %second.at
  %threads = call i64 @PyLong_AsLongLong(ptr %second)
  %error = call ptr @PyErr_Occurred()
  %no_error = icmp eq ptr %error, null
  br i1 %no_error, label %run, label %raise
run:
  %status = call i32 @enter(ptr %entry, ptr %block, i64 %threads)
  %failed = icmp sgt i32 %status, 0
  br i1 %failed, label %raise, label %answer
answer:
  %ran = add i32 %status, 1
  %ran.long = zext i32 %ran to i64
  %result = call ptr @PyBool_FromLong(i64 %ran.long)
  ret ptr %result
raise:
  ret ptr null
}

; Runs a kernel without the GIL. Returns 0, or -1 if it declined, or 1 with an exception set.
define internal i32 @enter(ptr %entry, ptr %block, i64 %threads) nounwind noinline {
  %ctx = alloca %Launch, align 128
  call void @begin(ptr %ctx, ptr %entry, i64 %threads)
  %address = call ptr @PyTuple_GetItem(ptr %entry, i64 0)
  %kernel = call ptr @PyLong_AsVoidPtr(ptr %address)
  %python = call ptr @PyEval_SaveThread()
  %returned = call i32 %kernel(ptr %ctx, ptr %block)
  call void @PyEval_RestoreThread(ptr %python)
  %recorded = load i32, ptr %ctx
  %clean = icmp eq i32 %recorded, 0
  %status = select i1 %clean, i32 %returned, i32 %recorded
  switch i32 %status, label %failed [ i32 0, label %answer  i32 -1, label %answer ]
answer:
  ret i32 %status
failed:
  call void @set_exception(ptr %ctx, i32 %status)
  ret i32 1
}

; A launch from native code, which does not hold the GIL. The kernel must accept the block. Returns
; null, or a new reference to the exception.
define ptr @ut_launch_natively(ptr %entry, ptr %kernel, ptr %block, i64 %threads) nounwind {
  %ctx = alloca %Launch, align 128
  call void @begin(ptr %ctx, ptr %entry, i64 %threads)
  %returned = call i32 %kernel(ptr %ctx, ptr %block)
  %recorded = load i32, ptr %ctx
  %clean = icmp eq i32 %recorded, 0
  %status = select i1 %clean, i32 %returned, i32 %recorded
  %succeeded = icmp eq i32 %status, 0
  br i1 %succeeded, label %done, label %failed
done:
  ret ptr null
failed:
  %gil = call i32 @PyGILState_Ensure()
  call void @set_exception(ptr %ctx, i32 %status)
  %type.at = getelementptr %Launch, ptr %ctx, i32 0, i32 6
  %value.at = getelementptr ptr, ptr %type.at, i64 1
  %traceback.at = getelementptr ptr, ptr %type.at, i64 2
  call void @PyErr_Fetch(ptr %type.at, ptr %value.at, ptr %traceback.at)
  call void @PyErr_NormalizeException(ptr %type.at, ptr %value.at, ptr %traceback.at)
  %type = load ptr, ptr %type.at
  %value = load ptr, ptr %value.at
  %traceback = load ptr, ptr %traceback.at
  call void @Py_DecRef(ptr %type)
  call void @Py_DecRef(ptr %traceback)
  call void @PyGILState_Release(i32 %gil)
  ret ptr %value
}

define internal void @begin(ptr %ctx, ptr %entry, i64 %threads) nounwind {
  call void @llvm.memset.p0.i64(ptr %ctx, i8 0, i64 64, i1 false)  ; all but the values
  %threads.at = getelementptr %Launch, ptr %ctx, i32 0, i32 3
  store i64 %threads, ptr %threads.at
  %generation = load i64, ptr @generation
  %generation.at = getelementptr %Launch, ptr %ctx, i32 0, i32 4
  store i64 %generation, ptr %generation.at
  %entry.at = getelementptr %Launch, ptr %ctx, i32 0, i32 5
  store ptr %entry, ptr %entry.at
  ret void
}

; A Python exception goes before a failure that raced with it, so that no Ctrl-C is lost.
define internal void @set_exception(ptr %ctx, i32 %status) nounwind noinline {
  %exception.at = getelementptr %Launch, ptr %ctx, i32 0, i32 6
  %exception = load [3 x ptr], ptr %exception.at
  %type = extractvalue [3 x ptr] %exception, 0
  %none = icmp eq ptr %type, null
  br i1 %none, label %make, label %restore
restore:
  %value = extractvalue [3 x ptr] %exception, 1
  %traceback = extractvalue [3 x ptr] %exception, 2
  call void @PyErr_Restore(ptr %type, ptr %value, ptr %traceback)
  ret void
make:
  %site.at = getelementptr %Launch, ptr %ctx, i32 0, i32 1
  %site = load i32, ptr %site.at
  %count.at = getelementptr %Launch, ptr %ctx, i32 0, i32 2
  %count = load i64, ptr %count.at
  %values = getelementptr %Launch, ptr %ctx, i32 0, i32 7
  %size = shl i64 %count, 3
  %bytes = call ptr @PyBytes_FromStringAndSize(ptr %values, i64 %size)
  %fail = call ptr @callback(ptr %ctx, i64 1)
  call ptr (ptr, ptr, ...) @PyObject_CallFunction(
    ptr %fail, ptr @fail_format, i32 %status, i32 %site, ptr %bytes)
  ret void
}

define internal ptr @callback(ptr %ctx, i64 %position) nounwind {
  %entry.at = getelementptr %Launch, ptr %ctx, i32 0, i32 5
  %entry = load ptr, ptr %entry.at
  %function = call ptr @PyTuple_GetItem(ptr %entry, i64 %position)
  ret ptr %function
}

define internal i32 @status(ptr %ctx) nounwind {
  %status = load atomic i32, ptr %ctx monotonic, align 4
  ret i32 %status
}

; Sets the status unless it is set already, and says whether it did.
define internal i1 @stop(ptr %ctx, i32 %status) nounwind {
  %exchange = cmpxchg ptr %ctx, i32 0, i32 %status monotonic monotonic
  %first = extractvalue { i32, i1 } %exchange, 1
  ret i1 %first
}

define internal void @record(ptr %ctx, i32 %status, i32 %site, ptr %values, i32 %given) nounwind {
  %first = call i1 @stop(ptr %ctx, i32 %status)
  br i1 %first, label %write, label %done
write:
  %site.at = getelementptr %Launch, ptr %ctx, i32 0, i32 1
  store i32 %site, ptr %site.at
  %kept = call i32 @llvm.umin.i32(i32 %given, i32 $MAX_VALUES)
  %count = zext i32 %kept to i64
  %count.at = getelementptr %Launch, ptr %ctx, i32 0, i32 2
  store i64 %count, ptr %count.at
  %values.at = getelementptr %Launch, ptr %ctx, i32 0, i32 7
  %size = shl i64 %count, 3
  call void @llvm.memcpy.p0.p0.i64(ptr %values.at, ptr %values, i64 %size, i1 false)
  br label %done
done:
  ret void
}

; Moves this thread's Python exception into the launch, unless one is there. Needs the GIL.
define internal void @keep_exception(ptr %ctx) nounwind {
  call i1 @stop(ptr %ctx, i32 $RAISED)
  %type.at = getelementptr %Launch, ptr %ctx, i32 0, i32 6
  %type = load ptr, ptr %type.at
  %first = icmp eq ptr %type, null
  br i1 %first, label %keep, label %drop
keep:
  %value.at = getelementptr ptr, ptr %type.at, i64 1
  %traceback.at = getelementptr ptr, ptr %type.at, i64 2
  call void @PyErr_Fetch(ptr %type.at, ptr %value.at, ptr %traceback.at)
  ret void
drop:
  call void @PyErr_Clear()
  ret void
}

; Fails the launch with `count` 64-bit values that describe why.
define i32 @ut_fail(ptr %ctx, i32 %site, ptr %values, i32 %count) nounwind {
  call void @record(ptr %ctx, i32 $FAILED, i32 %site, ptr %values, i32 %count)
  ret i32 $FAILED
}

; Hands `count` 64-bit values to Python to print. Any thread may call it.
define i32 @ut_print(ptr %ctx, i32 %site, ptr %values, i32 %count) nounwind {
  %gil = call i32 @PyGILState_Ensure()
  %words = zext i32 %count to i64
  %size = shl i64 %words, 3
  %bytes = call ptr @PyBytes_FromStringAndSize(ptr %values, i64 %size)
  %show = call ptr @callback(ptr %ctx, i64 2)
  %result = call ptr (ptr, ptr, ...) @PyObject_CallFunction(
    ptr %show, ptr @show_format, i32 %site, ptr %bytes)
  %raised = icmp eq ptr %result, null
  br i1 %raised, label %keep, label %done
keep:
  call void @keep_exception(ptr %ctx)
  br label %done
done:
  call void @Py_DecRef(ptr %result)  ; which accepts null
  call void @PyGILState_Release(i32 %gil)
  %status = call i32 @status(ptr %ctx)
  ret i32 %status
}

; The launch's status, once the main thread has run any signal handlers that are due. That thread
; is never a worker, so the launch is its own. No other asks for the GIL: Python would run no
; handler there, and at exit it ends a thread that asks, under the workers that use its stack.
define i32 @ut_poll(ptr %ctx) nounwind noinline {
  %self = call i64 @pthread_self()
  %main = load i64, ptr @main_thread
  %is_main = icmp eq i64 %self, %main
  br i1 %is_main, label %look_at_clock, label %done
look_at_clock:
  %now = call i64 @now()
  %next = load i64, ptr @next_poll
  %due = icmp sge i64 %now, %next
  br i1 %due, label %run_handlers, label %look_for_fork
run_handlers:
  %later = add i64 %now, $POLL_NS
  store i64 %later, ptr @next_poll
  %gil = call i32 @PyGILState_Ensure()
  %outcome = call i32 @PyErr_CheckSignals()
  %raised = icmp ne i32 %outcome, 0
  br i1 %raised, label %keep, label %release
keep:
  call void @keep_exception(ptr %ctx)
  br label %release
release:
  call void @PyGILState_Release(i32 %gil)
  br label %look_for_fork
look_for_fork:
  %forked = call i1 @forked(ptr %ctx)
  br i1 %forked, label %abandon, label %done
abandon:
  call i1 @stop(ptr %ctx, i32 $FORKED)
  br label %done
done:
  %status = call i32 @status(ptr %ctx)
  ret i32 %status
}

; Whether the launch began in this process's parent.
define internal i1 @forked(ptr %ctx) nounwind {
  %then.at = getelementptr %Launch, ptr %ctx, i32 0, i32 4
  %then = load i64, ptr %then.at
  %now = load atomic i64, ptr @generation monotonic, align 8
  %differ = icmp ne i64 %then, %now
  ret i1 %differ
}

; In nanoseconds.
define internal i64 @now() nounwind noinline {
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 $CLOCK_MONOTONIC, ptr %time)
  %seconds = load i64, ptr %time
  %fraction.at = getelementptr i64, ptr %time, i64 1
  %fraction = load i64, ptr %fraction.at
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %fraction
  ret i64 %now
}
