"""Outputs that are views of the same buffer as other tensors, judged by the sets of their bytes."""

import itertools
from collections import Counter

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from reference import DTYPES, assert_same_bits, random

import normkiln

KINDS = dict.fromkeys(["x", "residual", "dy", "dsum", "out", "sum_out"], "element")
KINDS |= dict.fromkeys(["weight", "bias"], "column") | dict.fromkeys(["mean", "rstd", "mean_out", "rstd_out"], "row")
ARGUMENTS = {
    normkiln.layer_norm: "x residual weight bias out sum_out mean_out rstd_out".split(),
    normkiln.rms_norm: "x residual weight out sum_out rstd_out".split(),
    normkiln.layer_norm_backward: "dy dsum x weight mean rstd out".split(),
    normkiln.rms_norm_backward: "dy dsum x weight rstd out".split(),
}
TRIALS = 60


def pairs():
    for function, names in ARGUMENTS.items():
        for other, output in itertools.combinations_with_replacement(names, 2):
            if output.endswith("out"):
                yield pytest.param(function, output, other, id=f"{function.__name__}-{output}-{other}")


def random_strides(rng, shape, dtype):
    """Those of a slice with steps of a larger array in any order, and now and then ones that repeat elements."""
    strides, step = [0] * len(shape), np.dtype(dtype).itemsize
    for d in rng.permutation(len(shape)) if rng.random() < 0.4 else reversed(range(len(shape))):
        step *= int(rng.choice([1, 1, 2, 3]))
        strides[d] = step * int(rng.choice([1, -1, 0], p=[0.72, 0.24, 0.04]))
        step *= max(shape[d] + int(rng.choice([0, 1, -1], p=[0.6, 0.35, 0.05])), 1)
    return strides


def addresses(view):
    """Of every byte of every element, with repeats."""
    starts = view.ctypes.data + np.tensordot(view.strides, np.indices(view.shape), 1)
    return (starts.reshape(-1, 1) + np.arange(view.itemsize)).ravel().tolist()


def random_call(rng, function, output, other):
    """The two named tensors lie near each other in one buffer. The rest have memory of their own."""
    dtype = DTYPES[rng.integers(len(DTYPES))]
    wide = np.float64 if dtype == np.float64 else np.float32
    leading = tuple(rng.integers(1, 5, rng.integers(1, 3)))
    normalized = (rng.choice([2, 3, 8, 17]),) if rng.random() < 0.7 else (2, 3)
    forms = {
        "element": (leading + normalized, dtype),
        "column": (normalized, wide if rng.random() < 0.5 else dtype),
        "row": (leading, wide),
    }
    tensors = {name: random(*forms[KINDS[name]], rng.integers(1000)) for name in ARGUMENTS[function]}

    strides = {name: random_strides(rng, *forms[KINDS[name]]) for name in (output, other)}
    if KINDS[output] == KINDS[other] and rng.random() < 0.6:
        strides[other] = strides[output]
    reach = max(int(np.abs(steps) @ tensors[name].shape) for name, steps in strides.items()) + 8
    memory = np.zeros(reach, np.float64).view(np.uint8)
    for name in (output, other):
        values = tensors[name]
        near = [0, values.itemsize * rng.integers(-3, 4), rng.choice(strides[output]), rng.integers(-reach, reach)]
        start = (4 * reach + (0 if name == output else rng.choice(near))) // values.itemsize
        tensors[name] = as_strided(memory.view(values.dtype)[start:], values.shape, strides[name])
        tensors[name][...] = values
    return tensors, normalized


def results_of(function, tensors, normalized):
    returned = function(normalized_shape=normalized, **tensors)
    gradients = returned[1:] if isinstance(returned, tuple) else ()
    return [*(tensor for name, tensor in tensors.items() if name.endswith("out")), *gradients]


def judge(function, tensors, normalized, output, other):
    written = addresses(tensors[output])
    overlaps = len(set(written)) < len(written)
    if other != output:
        others = addresses(tensors[other])
        overlaps |= other.endswith("out") and len(set(others)) < len(others)
        in_place = output in ("out", "sum_out") and other in ("x", "residual", "dy", "dsum") and written == others
        in_place &= not (other == "x" and "dy" in tensors)
        overlaps |= not in_place and not set(written).isdisjoint(others)

    before = {name: tensor.copy() for name, tensor in tensors.items()}
    expected = results_of(function, {name: tensor.copy() for name, tensor in before.items()}, normalized)
    try:
        actual = results_of(function, tensors, normalized)
    except ValueError as error:
        assert overlaps and "overlap" in str(error), error
        for name, tensor in tensors.items():
            assert_same_bits(tensor, before[name])
    else:
        for ours, of_copies in zip(actual, expected, strict=True):
            assert_same_bits(ours, of_copies)
    return overlaps


@pytest.mark.parametrize("function, output, other", list(pairs()))
def test_views_give_the_values_of_copies_and_only_overlapping_ones_may_be_refused(function, output, other):
    seen = Counter()
    for seed in range(TRIALS):
        rng = np.random.default_rng([seed, *f"{function.__name__} {output} {other}".encode()])
        tensors, normalized = random_call(rng, function, output, other)
        try:
            seen[judge(function, tensors, normalized, output, other)] += 1
        except AssertionError as error:
            for name in (output, other):
                view = tensors[name]
                error.add_note(f"seed {seed}: {name} {view.dtype} {view.shape} {view.strides} at {view.ctypes.data}")
            raise
    assert seen[True] and seen[False]


def test_an_output_one_row_ahead_of_x_is_refused_or_right():
    a = random((4, 6, 8))
    assert judge(normkiln.layer_norm, {"x": a[:, :-1], "out": a[:, 1:]}, (8,), "out", "x")
