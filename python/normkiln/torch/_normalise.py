"""Both norms in torch's operators, with the promises on range that the kernels keep, in derivatives of every order."""

from collections.abc import Sequence

from torch import Tensor


def normalise(v: Tensor, dims: Sequence[int], eps: Tensor | float, centres: bool) -> tuple[Tensor, Tensor]:
    """Returns the normalised v, and rstd. v may be a proxy of torch.fx, so nothing here branches on it."""
    if centres:  # the mean is rounded, so what is left after subtracting it is taken off too
        v = v - v.mean(dims, keepdim=True)
        v = v - v.mean(dims, keepdim=True)
    # The result does not depend on this size. Without it the squares of a large row overflow, and long before that the
    # cube in the derivative of rsqrt underflows. Either gives zeros.
    size = v.detach().abs().mean(dims, keepdim=True).nan_to_num() + abs(eps) ** 0.5
    v = v / size
    rstd = ((v * v).mean(dims, keepdim=True) + eps / size / size).rsqrt()
    return v * rstd, rstd / size
