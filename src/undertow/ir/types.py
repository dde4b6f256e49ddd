"""The types of IR values: scalars and arrays of them."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from undertow.caching import cached_property


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """A scalar type. There is one instance of each, so compare with `is`."""

    name: str
    kind: Literal["b", "i", "u", "f", "c"]
    size: int  # in bytes
    numpy_name: str

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is BF16:
            import ml_dtypes  # noqa: F401  (teaches NumPy the name, and is slow to import)
        return np.dtype(self.numpy_name)

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def is_complex(self) -> bool:
        return self.kind == "c"

    @property
    def is_inexact(self) -> bool:
        """Whether it is a float or complex, and so can have a derivative."""
        return self.kind in "fc"

    @property
    def part(self) -> "DType":
        """The dtype of its real part."""
        return self if self.kind != "c" else F32 if self.size == 8 else F64

    @property
    def widest(self) -> "DType":
        """The dtype in which sums of it are taken."""
        return {"f": F64, "c": C128}.get(self.kind, self)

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


BOOL = DType("bool", "b", 1, "bool")
I8 = DType("i8", "i", 1, "int8")
I16 = DType("i16", "i", 2, "int16")
I32 = DType("i32", "i", 4, "int32")
I64 = DType("i64", "i", 8, "int64")
U8 = DType("u8", "u", 1, "uint8")
U16 = DType("u16", "u", 2, "uint16")
U32 = DType("u32", "u", 4, "uint32")
U64 = DType("u64", "u", 8, "uint64")
F16 = DType("f16", "f", 2, "float16")
BF16 = DType("bf16", "f", 2, "bfloat16")
F32 = DType("f32", "f", 4, "float32")
F64 = DType("f64", "f", 8, "float64")

DTYPES = (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64)

# These last only until `passes/split_complex.py`, which runs before every other pass.
C64 = DType("c64", "c", 8, "complex64")
C128 = DType("c128", "c", 16, "complex128")
ALL_DTYPES = (*DTYPES, C64, C128)


class _FromNumPy(dict[np.dtype[Any], DType]):
    """Maps NumPy's dtypes to ours. It adds bf16 on first use, since that takes a slow import."""

    def __missing__(self, key: np.dtype[Any]) -> DType:
        if getattr(key, "name", None) != BF16.numpy_name or key != BF16.numpy:
            raise KeyError(key)
        return self.setdefault(key, BF16)

    def get(self, key: Any, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default

    def __contains__(self, key: object) -> bool:
        return self.get(key) is not None


FROM_NUMPY = _FromNumPy({dtype.numpy: dtype for dtype in ALL_DTYPES if dtype is not BF16})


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
