"""Calls the shared library as a binding for another language would: from_ctypes.py LIBRARY"""

import ctypes as c
import sys


class Tensor(c.Structure):
    _fields_ = [
        ("data", c.c_void_p),
        ("dtype", c.c_int32),
        ("rank", c.c_int32),
        ("shape", c.c_void_p),
        ("strides", c.c_void_p),
    ]


class ForwardArgs(c.Structure):
    _fields_ = [("struct_size", c.c_size_t), ("op", c.c_int32), ("normalized_rank", c.c_int32), ("eps", c.c_double)] + [
        (name, Tensor) for name in ("x", "weight", "bias", "y", "mean", "rstd", "residual", "sum")
    ]


library = c.CDLL(sys.argv[1])
library.normkiln_last_error.restype = c.c_char_p
x, y, shape = (c.c_float * 2)(1, 3), (c.c_float * 2)(), (c.c_int64 * 1)(2)
args = ForwardArgs(c.sizeof(ForwardArgs), x=Tensor(c.addressof(x), 1, 1, c.addressof(shape)))
assert library.normkiln_forward(c.byref(args), None) != 0
assert b"layer_norm: y" in library.normkiln_last_error()
args.y = Tensor(c.addressof(y), 1, 1, c.addressof(shape))
assert library.normkiln_forward(c.byref(args), None) == 0, library.normkiln_last_error()
assert list(y) == [-1, 1]
