; Launches that take their arguments from Python's objects, as `runtime/launch/direct.py` describes.
; Like `launch.ll`, it uses only CPython's stable ABI.
;
; `self` is a tuple. Item 0 maps a signature to (is_valid, entries, block, rows), items 1 to 9 are
; types, and the rest are the names of attributes.

%Words = type { i64, [512 x i64] }          ; count, words
%Row = type { i64, i64, i64, i64 }          ; position in the block, is float32, low, high
%PyBuffer = type { ptr, ptr, i64, i64, i32, i32, ptr, ptr, ptr, ptr, ptr }

@direct_name = private constant [7 x i8] c"direct\00"
@direct_method = internal global { ptr, ptr, i32, ptr }
  { ptr @direct_name, ptr @direct, i32 128, ptr null }
@_Py_NoneStruct = external global i8

declare void @PyBuffer_Release(ptr)
declare i64 @PyBytes_Size(ptr)
declare ptr @PyDict_GetItem(ptr, ptr)
declare double @PyFloat_AsDouble(ptr)
declare ptr @PyList_GetItem(ptr, i64)
declare i64 @PyList_Size(ptr)
declare ptr @PyObject_CallNoArgs(ptr)
declare ptr @PyObject_GetAttr(ptr, ptr)
declare i32 @PyObject_GetBuffer(ptr, ptr, i32)
declare i32 @PyObject_IsTrue(ptr)
declare ptr @PyObject_Type(ptr)
declare ptr @PySequence_GetItem(ptr, i64)
declare i64 @PySequence_Size(ptr)
declare i32 @PyType_IsSubtype(ptr, ptr)
declare void @Py_IncRef(ptr)

; Returns the built-in function `launch(args, options)`.
define ptr @ut_bind_direct(ptr %self) nounwind {
  %function = call ptr @PyCFunction_NewEx(ptr @direct_method, ptr %self, ptr null)
  ret ptr %function
}

define internal ptr @direct(ptr %self, ptr %arguments, i64 %given) nounwind {
start:
  %key = alloca %Words
  %values = alloca %Words
  store i64 0, ptr %key
  store i64 0, ptr %values
  %pair = load [2 x ptr], ptr %arguments
  %args = extractvalue [2 x ptr] %pair, 0
  %options = extractvalue [2 x ptr] %pair, 1
  call void @push_address(ptr %key, ptr %options)
  %is_gathered = call i1 @gather_all(ptr %self, ptr %args, ptr %key, ptr %values)
  %error = call ptr @PyErr_Occurred()
  %is_clean = icmp eq ptr %error, null
  %is_usable = and i1 %is_gathered, %is_clean
  br i1 %is_usable, label %look_up, label %refuse
look_up:
  %count = load i64, ptr %key
  %size = shl i64 %count, 3
  %text = getelementptr i64, ptr %key, i64 1
  %signature = call ptr @PyBytes_FromStringAndSize(ptr %text, i64 %size)
  %has_no_memory = icmp eq ptr %signature, null
  br i1 %has_no_memory, label %raise, label %find
find:
  %table = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %known = call ptr @PyDict_GetItem(ptr %table, ptr %signature)
  %is_new = icmp eq ptr %known, null
  br i1 %is_new, label %unknown, label %run
run:
  call void @Py_IncRef(ptr %known)  ; Another thread may empty the table while the kernel runs.
  %status = call i32 @run_known(ptr %known, ptr %values)
  call void @Py_DecRef(ptr %known)
  %is_stale = icmp eq i32 %status, -2
  br i1 %is_stale, label %unknown, label %answer
unknown:
  ret ptr %signature
answer:
  call void @Py_DecRef(ptr %signature)
  switch i32 %status, label %raise [ i32 0, label %done  i32 -1, label %refuse ]
done:
  %true = call ptr @PyBool_FromLong(i64 1)
  ret ptr %true
refuse:  ; The general route meets the same error, if there is one, and explains it.
  call void @PyErr_Clear()
  call void @Py_IncRef(ptr @_Py_NoneStruct)
  ret ptr @_Py_NoneStruct
raise:
  ret ptr null
}

define internal void @push(ptr %words, i64 %word) nounwind {
  %count = load i64, ptr %words
  %more = add i64 %count, 1
  store i64 %more, ptr %words
  %at = getelementptr i64, ptr %words, i64 %more
  store i64 %word, ptr %at
  ret void
}

define internal void @push_address(ptr %words, ptr %object) nounwind {
  %word = ptrtoint ptr %object to i64
  call void @push(ptr %words, i64 %word)
  ret void
}

; Returns a borrowed reference to an attribute that the object itself holds.
define internal ptr @attribute(ptr %self, ptr %object, i64 %item) nounwind {
  %name = call ptr @PyTuple_GetItem(ptr %self, i64 %item)
  %value = call ptr @PyObject_GetAttr(ptr %object, ptr %name)
  call void @Py_DecRef(ptr %value)
  ret ptr %value
}

define internal i1 @is_type(ptr %self, ptr %type, i64 %item) nounwind {
  %other = call ptr @PyTuple_GetItem(ptr %self, i64 %item)
  %is_same = icmp eq ptr %type, %other
  ret i1 %is_same
}

define internal i1 @is_subtype(ptr %self, ptr %type, i64 %item) nounwind {
  %base = call ptr @PyTuple_GetItem(ptr %self, i64 %item)
  %answer = call i32 @PyType_IsSubtype(ptr %type, ptr %base)
  %is_derived = icmp ne i32 %answer, 0
  ret i1 %is_derived
}

; Adds each item to the signature in `key`, and its address or number to `values`. Returns whether
; they can all go this way. An array of the greatest rank takes 133 words of the key.
define internal i1 @gather_all(ptr %self, ptr %items, ptr %key, ptr %values) nounwind {
start:
  %count = call i64 @PySequence_Size(ptr %items)
  call void @push(ptr %key, i64 %count)
  br label %test
test:
  %k = phi i64 [ 0, %start ], [ %next, %gather ]
  %is_finished = icmp sge i64 %k, %count
  br i1 %is_finished, label %succeed, label %measure
measure:
  %used = load i64, ptr %key
  %has_room = icmp ult i64 %used, 370
  br i1 %has_room, label %gather, label %fail
gather:
  %item = call ptr @PySequence_GetItem(ptr %items, i64 %k)
  %is_gathered = call i1 @gather(ptr %self, ptr %item, ptr %key, ptr %values)
  call void @Py_DecRef(ptr %item)
  %next = add i64 %k, 1
  br i1 %is_gathered, label %test, label %fail
succeed:
  ret i1 true
fail:
  ret i1 false
}

define internal i1 @gather(ptr %self, ptr %item, ptr %key, ptr %values) nounwind {
start:
  %is_missing = icmp eq ptr %item, null
  br i1 %is_missing, label %fail, label %classify
classify:
  %type = call ptr @PyObject_Type(ptr %item)
  call void @Py_DecRef(ptr %type)
  call void @push_address(ptr %key, ptr %type)
  %is_span = call i1 @is_type(ptr %self, ptr %type, i64 2)
  br i1 %is_span, label %span, label %try_wrapper
span:
  call void @gather_span(ptr %self, ptr %item, ptr %key, ptr %values)
  ret i1 true
try_wrapper:
  %is_wrapper = call i1 @is_type(ptr %self, ptr %type, i64 1)
  br i1 %is_wrapper, label %wrapper, label %try_numpy
wrapper:
  %inner = call ptr @attribute(ptr %self, ptr %item, i64 10)
  %has_span = call i1 @gather(ptr %self, ptr %inner, ptr %key, ptr %values)
  ret i1 %has_span
try_numpy:
  %is_numpy = call i1 @is_type(ptr %self, ptr %type, i64 3)
  br i1 %is_numpy, label %numpy, label %try_float
numpy:
  %has_buffer = call i1 @gather_numpy(ptr %self, ptr %item, ptr %key, ptr %values)
  ret i1 %has_buffer
try_float:
  %is_python_float = call i1 @is_type(ptr %self, ptr %type, i64 4)
  %is_numpy_float = call i1 @is_subtype(ptr %self, ptr %type, i64 5)
  %is_float = or i1 %is_python_float, %is_numpy_float
  br i1 %is_float, label %float, label %try_integer
float:
  %real = call double @PyFloat_AsDouble(ptr %item)
  %bits = bitcast double %real to i64
  call void @push(ptr %values, i64 %bits)
  ret i1 true
try_integer:
  %is_python_integer = call i1 @is_subtype(ptr %self, ptr %type, i64 6)
  %is_numpy_integer = call i1 @is_subtype(ptr %self, ptr %type, i64 7)
  %is_integer = or i1 %is_python_integer, %is_numpy_integer
  br i1 %is_integer, label %integer, label %try_tuple
integer:
  %whole = call i64 @PyLong_AsLongLong(ptr %item)
  call void @push(ptr %values, i64 %whole)
  ret i1 true
try_tuple:
  %is_tuple = call i1 @is_subtype(ptr %self, ptr %type, i64 8)
  br i1 %is_tuple, label %tuple, label %try_none
tuple:
  %has_items = call i1 @gather_all(ptr %self, ptr %item, ptr %key, ptr %values)
  ret i1 %has_items
try_none:
  %is_none = call i1 @is_type(ptr %self, ptr %type, i64 9)
  ret i1 %is_none
fail:
  ret i1 false
}

define internal void @gather_span(ptr %self, ptr %span, ptr %key, ptr %values) nounwind {
  %layout = call ptr @attribute(ptr %self, ptr %span, i64 11)
  call void @push_address(ptr %key, ptr %layout)
  %start = call ptr @attribute(ptr %self, ptr %span, i64 12)
  %address = call i64 @PyLong_AsLongLong(ptr %start)
  call void @push(ptr %values, i64 %address)
  %writeable = call ptr @attribute(ptr %self, ptr %span, i64 13)
  call void @push_address(ptr %key, ptr %writeable)
  %storage = call ptr @attribute(ptr %self, ptr %span, i64 14)
  %watchers = call ptr @attribute(ptr %self, ptr %storage, i64 15)
  %is_watched = call i32 @PyObject_IsTrue(ptr %watchers)
  %is_watched.word = sext i32 %is_watched to i64
  call void @push(ptr %key, i64 %is_watched.word)
  %is_traced = call ptr @attribute(ptr %self, ptr %storage, i64 16)
  call void @push_address(ptr %key, ptr %is_traced)
  %device = call ptr @attribute(ptr %self, ptr %storage, i64 17)
  call void @push_address(ptr %key, ptr %device)
  ret void
}

define internal i1 @gather_numpy(ptr %self, ptr %array, ptr %key, ptr %values) nounwind {
start:
  %buffer.at = alloca %PyBuffer
  %status = call i32 @PyObject_GetBuffer(ptr %array, ptr %buffer.at, i32 24)  ; PyBUF_STRIDES
  %has_buffer = icmp eq i32 %status, 0
  br i1 %has_buffer, label %describe, label %done
describe:
  %buffer = load %PyBuffer, ptr %buffer.at
  %data = extractvalue %PyBuffer %buffer, 0
  %read_only = extractvalue %PyBuffer %buffer, 4
  %rank = extractvalue %PyBuffer %buffer, 5
  %shape = extractvalue %PyBuffer %buffer, 7
  %strides = extractvalue %PyBuffer %buffer, 8
  %address = ptrtoint ptr %data to i64
  call void @push(ptr %values, i64 %address)
  %alignment = and i64 %address, 7
  call void @push(ptr %key, i64 %alignment)
  %dtype = call ptr @attribute(ptr %self, ptr %array, i64 18)
  call void @push_address(ptr %key, ptr %dtype)
  %read_only.word = sext i32 %read_only to i64
  call void @push(ptr %key, i64 %read_only.word)
  %axes = sext i32 %rank to i64
  call void @push(ptr %key, i64 %axes)
  br label %test
test:
  %axis = phi i64 [ 0, %describe ], [ %next, %each ]
  %is_finished = icmp eq i64 %axis, %axes
  br i1 %is_finished, label %release, label %each
each:
  %extent.at = getelementptr i64, ptr %shape, i64 %axis
  %extent = load i64, ptr %extent.at
  call void @push(ptr %key, i64 %extent)
  %stride.at = getelementptr i64, ptr %strides, i64 %axis
  %stride = load i64, ptr %stride.at
  call void @push(ptr %key, i64 %stride)
  %next = add i64 %axis, 1
  br label %test
release:
  call void @PyBuffer_Release(ptr %buffer.at)
  br label %done
done:
  ret i1 %has_buffer
}

; Returns what `enter` does, where -1 also stands for arrays that overlap, or -2 if not `is_valid`.
define internal i32 @run_known(ptr %known, ptr %values) nounwind {
start:
  %is_valid = call ptr @PyTuple_GetItem(ptr %known, i64 0)
  %is_unconditional = icmp eq ptr %is_valid, @_Py_NoneStruct
  br i1 %is_unconditional, label %fill, label %ask
ask:
  %answer = call ptr @PyObject_CallNoArgs(ptr %is_valid)
  %has_raised = icmp eq ptr %answer, null
  br i1 %has_raised, label %finish, label %judge
judge:
  %truth = call i32 @PyObject_IsTrue(ptr %answer)
  call void @Py_DecRef(ptr %answer)
  %holds = icmp eq i32 %truth, 1
  br i1 %holds, label %fill, label %finish
fill:
  %entries = call ptr @PyTuple_GetItem(ptr %known, i64 1)
  %template = call ptr @PyTuple_GetItem(ptr %known, i64 2)
  %size = call i64 @PyBytes_Size(ptr %template)
  %block = alloca i8, i64 %size, align 16
  %words = call ptr @PyBytes_AsString(ptr %template)
  call void @llvm.memcpy.p0.p0.i64(ptr %block, ptr %words, i64 %size, i1 false)
  %end = getelementptr i8, ptr %block, i64 %size
  %threads.at = getelementptr i64, ptr %end, i64 -1
  %threads = load i64, ptr %threads.at
  %packed = call ptr @PyTuple_GetItem(ptr %known, i64 3)
  %rows = call ptr @PyBytes_AsString(ptr %packed)
  %are_apart = call i1 @fill_block(ptr %block, ptr %rows, ptr %values)
  br i1 %are_apart, label %test, label %finish
test:  ; The list may grow while a variant runs, so its length is read afresh.
  %k = phi i64 [ 0, %fill ], [ %next, %run ]
  %count = call i64 @PyList_Size(ptr %entries)
  %has_more = icmp slt i64 %k, %count
  br i1 %has_more, label %run, label %finish
run:
  %entry = call ptr @PyList_GetItem(ptr %entries, i64 %k)
  %returned = call i32 @enter(ptr %entry, ptr %block, i64 %threads)
  %next = add i64 %k, 1
  %has_declined = icmp eq i32 %returned, -1
  br i1 %has_declined, label %test, label %finish
finish:
  %status = phi i32 [ 1, %ask ], [ -2, %judge ], [ -1, %fill ], [ -1, %test ], [ %returned, %run ]
  ret i32 %status
}

; Puts each value in its place. Returns false if the bytes of two arrays, first to last, overlap.
define internal i1 @fill_block(ptr %block, ptr %rows, ptr %values) nounwind {
start:
  %count = load i64, ptr %values
  %first = getelementptr i64, ptr %values, i64 1
  br label %test
test:
  %k = phi i64 [ 0, %start ], [ %next, %compare ]
  %is_finished = icmp eq i64 %k, %count
  br i1 %is_finished, label %done, label %place
place:
  %row.at = getelementptr %Row, ptr %rows, i64 %k
  %row = load %Row, ptr %row.at
  %value.at = getelementptr i64, ptr %first, i64 %k
  %value = load i64, ptr %value.at
  %double = bitcast i64 %value to double
  %single = fptrunc double %double to float
  %single.bits = bitcast float %single to i32
  %single.word = zext i32 %single.bits to i64
  %flag = extractvalue %Row %row, 1
  %is_single = icmp ne i64 %flag, 0
  %word = select i1 %is_single, i64 %single.word, i64 %value
  %position = extractvalue %Row %row, 0
  %word.at = getelementptr i64, ptr %block, i64 %position
  store i64 %word, ptr %word.at
  %low = call i64 @bound(ptr %rows, ptr %first, i64 %k, i64 2)
  %high = call i64 @bound(ptr %rows, ptr %first, i64 %k, i64 3)
  %next = add i64 %k, 1
  br label %compare
compare:
  %n = phi i64 [ 0, %place ], [ %later, %intersect ]
  %is_alone = icmp eq i64 %n, %k
  br i1 %is_alone, label %test, label %intersect
intersect:
  %other.low = call i64 @bound(ptr %rows, ptr %first, i64 %n, i64 2)
  %other.high = call i64 @bound(ptr %rows, ptr %first, i64 %n, i64 3)
  %common.low = call i64 @llvm.smax.i64(i64 %low, i64 %other.low)
  %common.high = call i64 @llvm.smin.i64(i64 %high, i64 %other.high)
  %overlap = icmp slt i64 %common.low, %common.high
  %later = add i64 %n, 1
  br i1 %overlap, label %done, label %compare
done:
  ret i1 %is_finished
}

define internal i64 @bound(ptr %rows, ptr %values, i64 %k, i64 %field) nounwind {
  %offset.at = getelementptr [4 x i64], ptr %rows, i64 %k, i64 %field
  %offset = load i64, ptr %offset.at
  %address.at = getelementptr i64, ptr %values, i64 %k
  %address = load i64, ptr %address.at
  %bound = add i64 %address, %offset
  ret i64 %bound
}
