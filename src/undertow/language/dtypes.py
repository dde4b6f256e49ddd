"""The public dtypes, such as `ut.f32`."""

from undertow.frontend.definitions.builtin import scalar_type
from undertow.ir import types

bool = scalar_type(types.BOOL)
i8 = scalar_type(types.I8)
i16 = scalar_type(types.I16)
i32 = scalar_type(types.I32)
i64 = scalar_type(types.I64)
u8 = scalar_type(types.U8)
u16 = scalar_type(types.U16)
u32 = scalar_type(types.U32)
u64 = scalar_type(types.U64)
f16 = scalar_type(types.F16)
bf16 = scalar_type(types.BF16)
f32 = scalar_type(types.F32)
f64 = scalar_type(types.F64)
c64 = scalar_type(types.C64)
c128 = scalar_type(types.C128)
