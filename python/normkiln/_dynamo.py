"""The one private part of torch that is needed before torch is imported."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


def while_tracing(function: Function) -> Function:
    """As torch.compiler.assume_constant_result, which would import Dynamo."""
    vars(function)["_dynamo_marked_constant"] = True
    return function
