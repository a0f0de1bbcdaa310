"""Finds the names that a function's code can use, and refuses code that assigns to anything but its own names."""

import dis
import enum
import functools
import types
from collections.abc import Mapping, Sequence
from typing import Any

_EFFECTS = ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL", "IMPORT_NAME")
_ON_ITEMS = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")
_IDLE = ("PUSH_NULL", "NOT_TAKEN", "PRECALL", "TO_BOOL", "RESUME", "EXTENDED_ARG")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")


class Reach(enum.IntEnum):
    """How far a proof came. Of several guesses at a call, the one that came furthest tells the most."""

    RAISED, NO_NORM, RAISED_IN_NORM, NO_KERNEL, NORM = range(5)


class Unproved(Exception):
    """Its reason completes "The module is left alone, since ..."."""

    def __init__(self, reason: str, reach: Reach = Reach.NORM) -> None:
        super().__init__(reason)
        self.reason, self.reach = reason, reach


def refusal(name: str) -> Unproved:
    return Unproved(f"it uses {name}, which could change unseen or have an effect", Reach.NO_NORM)


@functools.lru_cache(1024)
def _steps(code: types.CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in _IDLE or step.is_jump_target]


def _flag(steps: Sequence[dis.Instruction], names: Mapping[str, Any], own: Mapping[str, Any]) -> Any:
    """What the last steps give, if that is a global, a function that only returns one, or an attribute in `own`."""
    (first, name), (last, value) = [("", None), ("", None), *((step.opname, step.argval) for step in steps[-2:])][-2:]
    if last == "LOAD_GLOBAL" or not steps or steps[-1].is_jump_target:
        return names.get(value) if last == "LOAD_GLOBAL" else None
    if (first, last, value) == ("LOAD_GLOBAL", "CALL", 0) and isinstance(
        function := names.get(name), types.FunctionType
    ):
        body = _steps(function.__code__)
        return _flag(body[:1], function.__globals__, {}) if len(body) == 2 and body[1].opname in _ENDS else None
    return own.get(value) if (first[:9], name, last) == ("LOAD_FAST", "self", "LOAD_ATTR") else None


def _reachable(code: types.CodeType, names: Mapping[str, Any], own: Mapping[str, Any]) -> list[int]:
    """A branch that a flag turns off is not: the flag gets a guard."""
    steps = _steps(code)
    places, found = {step.offset: i for i, step in enumerate(steps)}, set[int]()
    own = {} if any(step.opname.startswith("STORE") and "self" in step.argrepr for step in steps) else own
    pending = [0, *(places[entry.target] for entry in dis.Bytecode(code).exception_entries)]  # type: ignore[attr-defined]
    while pending:
        if (i := pending.pop()) not in found and i < len(steps):
            found.add(i)
            step = steps[i]
            ways = [i + 1] * (step.opname not in _ENDS) + ([places[step.argval]] if step.opcode in dis.hasjrel else [])
            is_test = step.opname.startswith("POP_JUMP") and step.opname.endswith(("_TRUE", "_FALSE"))
            flag = _flag(steps[:i], names, own) if is_test and not step.is_jump_target else None
            pending += [ways[flag == step.opname.endswith("TRUE")]] if type(flag) is bool else ways
    return sorted(found)


def scan(code: types.CodeType, names: Mapping[str, Any], own: Mapping[str, Any]) -> tuple[set[str], set[str], set[str]]:
    """Its outer names, attributes and strings, with those of the functions in it. `own` has the flags of its self."""
    steps, found = _steps(code), (set[str](), set[str](), {c for c in code.co_consts if isinstance(c, str)})
    for i in _reachable(code, names, own):
        name, value = steps[i].opname, steps[i].argval
        if name in _EFFECTS or (name in ("STORE_DEREF", "DELETE_DEREF") and value in code.co_freevars):
            raise Unproved(f"it {'imports' if name == 'IMPORT_NAME' else 'changes'} {value}", Reach.NO_NORM)
        if name == "PUSH_EXC_INFO" and steps[i + 1].opname != "WITH_EXCEPT_START":
            raise Unproved("it catches exceptions", Reach.NO_NORM)
        if name in _ON_ITEMS or (name == "BINARY_OP" and steps[i].argrepr.endswith("=")):
            found[1].add("__setitem__")
        if name == "LOAD_GLOBAL" and value in ("getattr", "hasattr"):
            following = [step.opname for step in steps[i + 1 : i + 4]]
            if (
                steps[i + 1].argval != "self"
                or following[1] != "LOAD_CONST"
                or following[2] not in ("CALL", "LOAD_CONST", "LOAD_SMALL_INT")
            ):
                raise refusal(f"{value} on more than self and constants")
            found[1].add(steps[i + 2].argval)
        if name in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            found[name != "LOAD_GLOBAL"].add(value)
        if steps[i].opcode in dis.hasfree or name.startswith("LOAD_FAST"):
            found[0].update(set(code.co_freevars).intersection(value if type(value) is tuple else [value]))
        if isinstance(value, types.CodeType):
            for so_far, more in zip(found, scan(value, names, {}), strict=True):
                so_far |= more
    return found
