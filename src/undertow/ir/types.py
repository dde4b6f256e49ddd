"""The types of IR values: scalars and arrays of them."""

from dataclasses import dataclass
from typing import Any, Literal

import ml_dtypes
import numpy as np


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """A scalar type. There is one instance of each, so compare with `is`."""

    name: str
    kind: Literal["b", "i", "u", "f"]
    numpy: np.dtype[Any]

    @property
    def size(self) -> int:
        return self.numpy.itemsize

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def is_half(self) -> bool:
        return self.kind == "f" and self.size == 2

    @property
    def is_integer(self) -> bool:
        return self.kind in "iu"

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name.upper()


BOOL = DType("bool", "b", np.dtype(np.bool_))
I8 = DType("i8", "i", np.dtype(np.int8))
I16 = DType("i16", "i", np.dtype(np.int16))
I32 = DType("i32", "i", np.dtype(np.int32))
I64 = DType("i64", "i", np.dtype(np.int64))
U8 = DType("u8", "u", np.dtype(np.uint8))
U16 = DType("u16", "u", np.dtype(np.uint16))
U32 = DType("u32", "u", np.dtype(np.uint32))
U64 = DType("u64", "u", np.dtype(np.uint64))
F16 = DType("f16", "f", np.dtype(np.float16))
BF16 = DType("bf16", "f", np.dtype(ml_dtypes.bfloat16))
F32 = DType("f32", "f", np.dtype(np.float32))
F64 = DType("f64", "f", np.dtype(np.float64))

DTYPES = (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64)
FROM_NUMPY = {dtype.numpy: dtype for dtype in DTYPES}


@dataclass(frozen=True)
class ArrayType:
    """An array of scalars. An extent is None where it is known only at run time."""

    dtype: DType
    shape: tuple[int | None, ...]

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __repr__(self) -> str:
        extents = ", ".join(":" if n is None else str(n) for n in self.shape)
        return f"{self.dtype}[{extents}]"


Type = DType | ArrayType
