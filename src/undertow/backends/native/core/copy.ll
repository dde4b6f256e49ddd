; A kernel that copies or clears bytes. Each thread takes one contiguous share. It has the same
; share in most other kernels, so the source tends to be in its own cache.

; The fields are the target, the source (null for zeros), the size in bytes, the size of a share,
; and whether to bypass the caches. To bypass them, the target and the share must be multiples of
; 64.
%Copy = type { ptr, ptr, i64, i64, i64 }

define i32 @ut_copy(ptr %ctx, ptr %args) nounwind {
  %copy = load %Copy, ptr %args
  %bytes = extractvalue %Copy %copy, 2
  %share = extractvalue %Copy %copy, 3
  %last = sub i64 %bytes, 1
  %before = udiv i64 %last, %share
  %count = add i64 %before, 1
  %status = call i32 @ut_run_tasks(ptr %ctx, ptr @copy_share, ptr %args, i64 %count)
  ret i32 %status
}

; Copies on behalf of a compiled kernel. It chooses the shares as `copy.py` does.
define i32 @ut_copy_bytes(ptr %ctx, ptr %target, ptr %source, i64 %bytes) nounwind {
  %args = alloca %Copy
  %empty = icmp eq i64 %bytes, 0
  br i1 %empty, label %done, label %copy
copy:
  %threads.at = getelementptr %Launch, ptr %ctx, i32 0, i32 3
  %threads = load i64, ptr %threads.at
  %part = udiv i64 %bytes, %threads
  %padded = or i64 %part, 63
  %lines = add i64 %padded, 1
  %share = call i64 @llvm.smax.i64(i64 %lines, i64 $LEAST_COPY_SHARE)
  %with.target = insertvalue %Copy zeroinitializer, ptr %target, 0
  %with.source = insertvalue %Copy %with.target, ptr %source, 1
  %with.bytes = insertvalue %Copy %with.source, i64 %bytes, 2
  %with.share = insertvalue %Copy %with.bytes, i64 %share, 3
  store %Copy %with.share, ptr %args
  %status = call i32 @ut_copy(ptr %ctx, ptr %args)
  ret i32 %status
done:
  ret i32 0
}

define internal i32 @copy_share(ptr %ctx, ptr %args, i64 %task) nounwind {
entry:
  %copy = load %Copy, ptr %args
  %target = extractvalue %Copy %copy, 0
  %source = extractvalue %Copy %copy, 1
  %bytes = extractvalue %Copy %copy, 2
  %share = extractvalue %Copy %copy, 3
  %bypass = extractvalue %Copy %copy, 4
  %start = mul i64 %task, %share
  %left = sub i64 %bytes, %start
  %size = call i64 @llvm.smin.i64(i64 %left, i64 %share)
  %to = getelementptr i8, ptr %target, i64 %start
  %from = getelementptr i8, ptr %source, i64 %start
  %clears = icmp eq ptr %source, null
  br i1 %clears, label %clear, label %choose
clear:
  call void @llvm.memset.p0.i64(ptr %to, i8 0, i64 %size, i1 false)
  ret i32 0
choose:
  %streams = icmp ne i64 %bypass, 0
  br i1 %streams, label %stream, label %plain
plain:
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %size, i1 false)
  ret i32 0
stream:
  call void @stream(ptr %to, ptr %from, i64 %size)
  fence seq_cst
  ret i32 0
}

; Copies with non-temporal stores to an address that is a multiple of 64. A fence must follow.
define internal void @stream(ptr %to, ptr %from, i64 %size) nounwind {
entry:
  %whole = and i64 %size, -64
  br label %next
next:
  %done = phi i64 [ 0, %entry ], [ %further, %line ]
  %to.now = getelementptr i8, ptr %to, i64 %done
  %from.now = getelementptr i8, ptr %from, i64 %done
  %more = icmp slt i64 %done, %whole
  br i1 %more, label %line, label %rest
line:
  %data = load <8 x i64>, ptr %from.now, align 1
  store <8 x i64> %data, ptr %to.now, align 64, !nontemporal !{i32 1}
  %further = add i64 %done, 64
  br label %next
rest:
  %remaining = sub i64 %size, %done
  %any = icmp sgt i64 %remaining, 0
  br i1 %any, label %last, label %end
last:
  call void @llvm.memcpy.p0.p0.i64(ptr %to.now, ptr %from.now, i64 %remaining, i1 false)
  br label %end
end:
  ret void
}
