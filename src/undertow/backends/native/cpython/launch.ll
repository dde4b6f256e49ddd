; Launches from Python, and the callbacks with which a running kernel reports to Python.
; This file uses only functions of CPython's stable ABI, and nothing of its objects' layout.

@name = private constant [7 x i8] c"launch\00"
@usage = private constant [32 x i8] c"a launch takes args and threads\00"
@fail_format = private constant [4 x i8] c"iiN\00"
@show_format = private constant [3 x i8] c"iN\00"
@address_format = private constant [2 x i8] c"n\00"
; This is a PyMethodDef, in which 128 is METH_FASTCALL.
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

; Returns the built-in function `launch(args: bytes, threads: int) -> bool` for an entry's tuple.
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

; Runs a kernel without the GIL. Returns 0 if it ran, -1 if it declined, or 1 with an exception set.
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

; Launches a kernel from native code that does not hold the GIL. The kernel must accept the block.
; Returns null on success, or else a new reference to the exception.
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

; Raises the launch's error. A Python exception takes precedence over a failure that raced with it,
; so that no Ctrl-C is lost.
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

; Moves this thread's Python exception into the launch, unless one is there. The GIL must be held.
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
  call void @Py_DecRef(ptr %result)  ; Py_DecRef accepts null.
  call void @PyGILState_Release(i32 %gil)
  %status = call i32 @status(ptr %ctx)
  ret i32 %status
}

; Runs the signal handlers that are due, and keeps an exception that one of them raises.
define internal void @run_signal_handlers(ptr %ctx) nounwind {
  %gil = call i32 @PyGILState_Ensure()
  %outcome = call i32 @PyErr_CheckSignals()
  %raised = icmp ne i32 %outcome, 0
  br i1 %raised, label %keep, label %release
keep:
  call void @keep_exception(ptr %ctx)
  br label %release
release:
  call void @PyGILState_Release(i32 %gil)
  ret void
}

; Has Python add a variant for `block`. Returns the variant after `link`, or null if Python raised.
define internal ptr @compile_variant(ptr %ctx, ptr %callee, ptr %link, ptr %block) nounwind {
  %gil = call i32 @PyGILState_Ensure()
  %add.at = getelementptr %Callee, ptr %callee, i32 0, i32 1
  %add = load ptr, ptr %add.at
  %result = call ptr (ptr, ptr, ...) @PyObject_CallFunction(
    ptr %add, ptr @address_format, ptr %block)
  %raised = icmp eq ptr %result, null
  br i1 %raised, label %keep, label %added
keep:
  call void @keep_exception(ptr %ctx)
  call void @PyGILState_Release(i32 %gil)
  ret ptr null
added:
  call void @Py_DecRef(ptr %result)
  %new = load atomic ptr, ptr %link acquire, align 8
  call void @PyGILState_Release(i32 %gil)
  ret ptr %new
}
