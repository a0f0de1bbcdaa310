"""NumPy's dtypes and the values of normkiln_dtype."""

from typing import Any

import ml_dtypes
import numpy as np

BY_CODE: dict[int, np.dtype[Any]] = {
    1: np.dtype(np.float32),
    2: np.dtype(np.float16),
    3: np.dtype(ml_dtypes.bfloat16),
    4: np.dtype(np.float64),
}
CODES = {dtype: code for code, dtype in BY_CODE.items()}


def unknown_dtype(name: str, dtype: object) -> TypeError:
    return TypeError(f"{name} has dtype {dtype}; expected float32, float16, bfloat16 or float64")
