"""Mistakes in a handler that would have its steps skipped, its input stored as its output, or its work repeated."""

from __future__ import annotations

import difflib
import dis
import inspect
import sys
import traceback
from collections.abc import Iterator
from types import CodeType
from typing import Any

_WORK = ("preprocess", "process", "postprocess")
_STEPS = ("setup", *_WORK)
# What other frameworks call a step. These are without underscores.
_ALIASES = {
    "setup": {"load", "loadmodel", "initialize"},
    "preprocess": {"preprocessitem"},
    "process": {"processbatch", "processitem", "processitems", "predict", "infer", "inference", "handle", "run"},
    "postprocess": {"postprocessitem"},
}


def _names_in(code: CodeType) -> set[str]:
    """The names and strings that a function mentions."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _names_in(constant)
        elif isinstance(constant, str):
            names.add(constant)
    return names


def _attributes_read(code: CodeType) -> Iterator[str]:
    """Unlike _names_in, it leaves out what the code only defines."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _attributes_read(instruction.argval)


def _is_used_elsewhere(name: str, cls: type) -> bool:
    """Whether a class's other parents mention a method, or the script that serves it, with all that this defines."""
    inherited = [code for owner in cls.__mro__ for code in _functions(dict(vars(owner))).values()]
    callers = [frame.f_code for frame, _ in traceback.walk_stack(inspect.currentframe())]
    return any(name in _attributes_read(code) for code in [*inherited, *callers])


def _functions(namespace: dict[str, Any]) -> dict[str, CodeType]:
    """The code of each function in a class or a module, beneath any decorators."""
    found = {}
    for name, value in list(namespace.items()):
        if type(value) in (staticmethod, classmethod):
            value = value.__func__
        elif type(value) is property:
            value = value.fget
        if type(value) is type(_functions):
            found[name] = getattr(inspect.unwrap(value), "__code__", value.__code__)
    return found


def _meant(name: str, dispatches: bool) -> str | None:
    """The step that a name resembles. In a class that looks methods up by name, only a misspelling counts."""
    plain = name.replace("_", "").lower()
    for step, aliases in _ALIASES.items():
        if plain in aliases and not dispatches:
            return step
    return next(iter(difflib.get_close_matches(plain, _STEPS, n=1, cutoff=0.84)), None)


def find_mistake(handler: object, base: type) -> str | None:
    """Says why a handler cannot be what its writer meant. It comes after setup, which may assign a step."""
    cls = type(handler)
    if cls is base and not base.__subclasses__():  # Handler().serve() alone is an echo on purpose
        return None
    skipped = [step for step in _STEPS if getattr(getattr(handler, step), "__func__", None) is getattr(base, step)]
    for step in _STEPS:
        if inspect.iscoroutinefunction(getattr(handler, step)):
            return f"{cls.__name__}.{step} is async, and nothing would await it; make it a plain method"

    loose = _functions(getattr(sys.modules.get(cls.__module__), "__dict__", {}))
    methods: list[tuple[str, CodeType]] = []
    for owner in cls.__mro__:
        if issubclass(owner, base) and owner is not base:
            methods += _functions(dict(vars(owner))).items()
    used = set().union(*(_names_in(code) for _, code in [*methods, *loose.items()]))
    for name, code in methods:
        if name in _STEPS or name in used or "serve" in code.co_names:
            continue
        if (meant := _meant(name, "getattr" in used)) in skipped and not _is_used_elsewhere(name, cls):
            return (
                f"{cls.__name__}.{name} is never called; if it is the step {meant}, give it that name, or else another"
            )
    for step in skipped:
        if step in loose and step not in used and loose[step].co_varnames[:1] == ("self",):
            return f"{step} lies outside the class {cls.__name__}, and is never called; indent it"

    if all(step in skipped for step in _WORK):
        return f"{cls.__name__} overrides none of preprocess, process and postprocess, so it would only copy its input"
    return None


def _names_reached(handler: object, base: type, *steps: str) -> set[str]:
    """What some steps mention, with the methods and the functions of the handler's modules that they name."""
    classes = [cls for cls in type(handler).__mro__ if cls not in (base, object)]
    modules = [getattr(sys.modules.get(cls.__module__), "__dict__", {}) for cls in classes]
    spaces = [_functions(dict(space)) for space in [vars(handler), *map(vars, classes), *modules]]
    names, new = set[str](), set(steps)
    while new:
        names |= new
        new = {found for space in spaces for name in new & space.keys() for found in _names_in(space[name])} - names
    return names


def repeats_other_ranks(handler: object, base: type) -> bool:
    """Whether a copy has no process group, and seems to take no share of the work by its rank."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return False
    if sys.modules.keys() & {"mpi4py", "horovod", "jax", "cupyx.distributed", "paddle.distributed"}:
        return False  # these have groups of their own
    sizes = {"world_size", "WORLD_SIZE"}
    return not (
        _names_reached(handler, base, "preprocess", "process") & {"rank", "RANK", *sizes}
        or _names_reached(handler, base, "setup") & sizes
    )
