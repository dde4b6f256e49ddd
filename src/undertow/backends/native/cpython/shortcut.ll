; Calls from Python that go straight to a kernel. `shortcut.py` describes the instructions.

%Instruction = type { i64, i64, i64, i64 }  ; code, a, b, c

@dispatch_name = private constant [9 x i8] c"dispatch\00"
; A PyMethodDef; 130 is METH_FASTCALL | METH_KEYWORDS.
@dispatch_method = internal global { ptr, ptr, i32, ptr }
  { ptr @dispatch_name, ptr @dispatch, i32 130, ptr null }

declare ptr @PyDict_GetItem(ptr, ptr)
declare double @PyFloat_AsDouble(ptr)
declare ptr @PyList_GetItem(ptr, i64)
declare i64 @PyList_Size(ptr)
declare ptr @PyObject_CallNoArgs(ptr)
declare ptr @PyObject_GetAttr(ptr, ptr)
declare i64 @PyObject_Size(ptr)
declare ptr @PyObject_Vectorcall(ptr, ptr, i64, ptr)
declare void @Py_IncRef(ptr)

; Makes the built-in function for the tuple (list of shortcuts, function for any other call).
define ptr @ut_bind_shortcuts(ptr %self) nounwind {
  %function = call ptr @PyCFunction_NewEx(ptr @dispatch_method, ptr %self, ptr null)
  ret ptr %function
}

; The GIL may be let go on the way, so the list's length is read afresh for each shortcut.
define internal ptr @dispatch(ptr %self, ptr %arguments, i64 %given, ptr %keywords) nounwind {
start:
  %table = call ptr @PyTuple_GetItem(ptr %self, i64 0)
  %positional = icmp eq ptr %keywords, null
  br i1 %positional, label %head, label %other
head:
  %k = phi i64 [ 0, %start ], [ %next, %try ]
  %count = call i64 @PyList_Size(ptr %table)
  %more = icmp slt i64 %k, %count
  br i1 %more, label %try, label %other
try:
  %shortcut = call ptr @PyList_GetItem(ptr %table, i64 %k)
  call void @Py_IncRef(ptr %shortcut)
  %status = call i32 @attempt(ptr %shortcut, ptr %arguments, i64 %given)
  call void @Py_DecRef(ptr %shortcut)
  %next = add i64 %k, 1
  switch i32 %status, label %raise [ i32 -1, label %head  i32 0, label %done ]
done:
  call void @Py_IncRef(ptr @_Py_NoneStruct)
  ret ptr @_Py_NoneStruct
raise:
  ret ptr null
other:
  %fallback = call ptr @PyTuple_GetItem(ptr %self, i64 1)
  %result = call ptr @PyObject_Vectorcall(ptr %fallback, ptr %arguments, i64 %given, ptr %keywords)
  ret ptr %result
}

@_Py_NoneStruct = external global i8

; For the tuple (instructions, objects to keep alive), what `enter` returns.
define internal i32 @attempt(ptr %shortcut, ptr %arguments, i64 %given) nounwind {
start:
  %r = alloca [$REGISTERS x i64]
  %owned = alloca [$REGISTERS x ptr]
  %owned.count = alloca i64
  store i64 0, ptr %owned.count
  %inputs = getelementptr i64, ptr %r, i64 $INPUTS
  store ptr %arguments, ptr %inputs
  %given.at = getelementptr i64, ptr %inputs, i64 1
  store i64 %given, ptr %given.at
  %bytes = call ptr @PyTuple_GetItem(ptr %shortcut, i64 0)
  %code = call ptr @PyBytes_AsString(ptr %bytes)
  %status.at = getelementptr i64, ptr %r, i64 $STATUS
  store i64 -1, ptr %status.at
  call void @interpret(ptr %code, ptr %r, ptr %owned, ptr %owned.count)
  %status.word = load i64, ptr %status.at
  %status = trunc i64 %status.word to i32
  br label %release
release:
  %left = load i64, ptr %owned.count
  %none = icmp eq i64 %left, 0
  br i1 %none, label %done, label %drop
drop:
  %last = sub i64 %left, 1
  store i64 %last, ptr %owned.count
  %object.at = getelementptr ptr, ptr %owned, i64 %last
  %object = load ptr, ptr %object.at
  call void @Py_DecRef(ptr %object)
  br label %release
done:
  ret i32 %status
}

define internal i64 @run_first(ptr %entries, ptr %block, i64 %threads) nounwind {
start:
  br label %head
head:
  %k = phi i64 [ 0, %start ], [ %next, %run ]
  %count = call i64 @PyList_Size(ptr %entries)
  %more = icmp slt i64 %k, %count
  br i1 %more, label %run, label %done
run:
  %entry = call ptr @PyList_GetItem(ptr %entries, i64 %k)
  %returned = call i32 @enter(ptr %entry, ptr %block, i64 %threads)
  %next = add i64 %k, 1
  %declined = icmp eq i32 %returned, -1
  br i1 %declined, label %head, label %done
done:
  %status = phi i32 [ -1, %head ], [ %returned, %run ]
  %word = sext i32 %status to i64
  ret i64 %word
}

; Returns at the end, or at the first test that fails.
define internal void @interpret(ptr %code, ptr %r, ptr %owned, ptr %owned.count) nounwind {
start:
  br label %fetch
fetch:
  %at = phi ptr [ %code, %start ], [ %after, %set ], [ %after, %equal ], [ %after, %apart ],
    [ %after, %less ], [ %after, %store ], [ %after, %run ]
  %after = getelementptr %Instruction, ptr %at, i64 1
  %instruction = load %Instruction, ptr %at
  %op = extractvalue %Instruction %instruction, 0
  %a = extractvalue %Instruction %instruction, 1
  %b = extractvalue %Instruction %instruction, 2
  %c = extractvalue %Instruction %instruction, 3
  %a.at = getelementptr i64, ptr %r, i64 %a
  %b.at = getelementptr i64, ptr %r, i64 %b
  %x = load i64, ptr %b.at
  %object = inttoptr i64 %x to ptr
  %name = inttoptr i64 %c to ptr
  switch i64 %op, label %miss [
    i64 $OP_CONSTANT, label %set        i64 $OP_LOAD, label %load
    i64 $OP_MASK, label %mask           i64 $OP_CLIP, label %clip
    i64 $OP_ADD, label %arithmetic      i64 $OP_MULTIPLY, label %arithmetic
    i64 $OP_EQUAL, label %equal         i64 $OP_APART, label %apart
    i64 $OP_ITEM, label %item           i64 $OP_LENGTH, label %length
    i64 $OP_ATTRIBUTE, label %attribute i64 $OP_CALL, label %call
    i64 $OP_INTEGER, label %integer     i64 $OP_FLOAT, label %float
    i64 $OP_BELOW, label %less          i64 $OP_STORE, label %store
    i64 $OP_RUN, label %run ]
set:
  %value = phi i64 [ %c, %fetch ], [ %loaded, %load ], [ %masked, %mask ], [ %clipped, %clip ],
    [ %computed, %arithmetic ], [ %found.word, %item ], [ %size, %length ], [ %new.word, %keep ],
    [ %number, %converted ]
  store i64 %value, ptr %a.at
  br label %fetch
load:
  %field = getelementptr i8, ptr %object, i64 %c
  %loaded = load i64, ptr %field
  br label %set
mask:
  %masked = and i64 %x, %c
  br label %set
clip:
  %clipped = call i64 @llvm.smin.i64(i64 %x, i64 %c)
  br label %set
arithmetic:
  %y.at = getelementptr i64, ptr %r, i64 %c
  %y = load i64, ptr %y.at
  %sum = add i64 %x, %y
  %product = mul i64 %x, %y
  %is_sum = icmp eq i64 %op, $OP_ADD
  %computed = select i1 %is_sum, i64 %sum, i64 %product
  br label %set
equal:
  %same = icmp eq i64 %x, %c
  br i1 %same, label %fetch, label %miss
less:
  %limit.at = getelementptr i64, ptr %r, i64 %c
  %limit = load i64, ptr %limit.at
  %is_less = icmp slt i64 %x, %limit
  br i1 %is_less, label %fetch, label %miss
store:
  %place = getelementptr i8, ptr %object, i64 %c
  %stored = load i64, ptr %a.at
  store i64 %stored, ptr %place
  br label %fetch
run:
  %status = call i64 @run_first(ptr %object, ptr %a.at, i64 %c)
  %status.at = getelementptr i64, ptr %r, i64 $STATUS
  store i64 %status, ptr %status.at
  br label %fetch
apart:
  %first = load [2 x i64], ptr %a.at
  %second = load [2 x i64], ptr %b.at
  %first.low = extractvalue [2 x i64] %first, 0
  %first.high = extractvalue [2 x i64] %first, 1
  %second.high = extractvalue [2 x i64] %second, 1
  %below = icmp ule i64 %first.high, %x
  %above = icmp ule i64 %second.high, %first.low
  %disjoint = or i1 %below, %above
  br i1 %disjoint, label %fetch, label %miss
item:
  %found = call ptr @PyDict_GetItem(ptr %object, ptr %name)
  %found.word = ptrtoint ptr %found to i64
  br label %set
length:
  %size = call i64 @PyObject_Size(ptr %object)
  br label %set
attribute:
  %member = call ptr @PyObject_GetAttr(ptr %object, ptr %name)
  br label %own
call:
  %answer = call ptr @PyObject_CallNoArgs(ptr %object)
  br label %own
own:
  %new = phi ptr [ %member, %attribute ], [ %answer, %call ]
  %absent = icmp eq ptr %new, null
  br i1 %absent, label %forgive, label %keep
keep:
  %held = load i64, ptr %owned.count
  %held.at = getelementptr ptr, ptr %owned, i64 %held
  store ptr %new, ptr %held.at
  %held.more = add i64 %held, 1
  store i64 %held.more, ptr %owned.count
  %new.word = ptrtoint ptr %new to i64
  br label %set
integer:
  %whole = call i64 @PyLong_AsLongLong(ptr %object)
  br label %converted
float:
  %double = call double @PyFloat_AsDouble(ptr %object)
  %single = fptrunc double %double to float
  %single.bits = bitcast float %single to i32
  %single.word = zext i32 %single.bits to i64
  %double.word = bitcast double %double to i64
  %is_single = icmp eq i64 %c, 4
  %bits = select i1 %is_single, i64 %single.word, i64 %double.word
  br label %converted
converted:
  %number = phi i64 [ %whole, %integer ], [ %bits, %float ]
  %error = call ptr @PyErr_Occurred()
  %fine = icmp eq ptr %error, null
  br i1 %fine, label %set, label %forgive
forgive:  ; the general path meets the same error, and explains it
  call void @PyErr_Clear()
  br label %miss
miss:
  ret void
}
