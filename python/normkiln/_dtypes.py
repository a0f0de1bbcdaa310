"""NumPy's dtypes and the values of normkiln_dtype."""

from typing import Any

import ml_dtypes
import numpy as np

FLOATS: dict[int, np.dtype[Any]] = {
    1: np.dtype(np.float32),
    2: np.dtype(np.float16),
    3: np.dtype(ml_dtypes.bfloat16),
    4: np.dtype(np.float64),
}
BY_CODE = {**FLOATS, 5: np.dtype(np.int8), 6: np.dtype(ml_dtypes.float8_e4m3fn)}
BY_CODE |= {7: np.dtype(np.bool_), 8: np.dtype(ml_dtypes.float8_e8m0fnu)}
NAMES = dict(enumerate(["f32", "f16", "bf16", "f64", "i8", "f8e4m3", "bool", "e8m0"], start=1))  # in op files
CODES = {dtype: code for code, dtype in FLOATS.items()}  # those that an op can have


def unknown_dtype(name: str, dtype: object, expected: object = "float32, float16, bfloat16 or float64") -> TypeError:
    return TypeError(f"{name} has dtype {dtype}; expected {expected}")
