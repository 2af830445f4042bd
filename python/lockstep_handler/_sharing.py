"""What a handler's steps have in common, which decides whether they may run at the same time.

It errs towards finding too much: a name counts wherever the user's code mentions it, on whatever object.
"""

from __future__ import annotations

import dis
import enum
import gc
import logging
import os
import re
import sys
from collections.abc import Hashable, Iterable
from pathlib import PurePath
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from ._modules import is_installed

_MOST_OBJECTS = 2_000_000
_MOST_PATH_CHARACTERS = 1024
_CONSTANT = (type(None), int, float, complex, bytes, range, enum.Enum, re.Pattern, logging.Logger)
# Likewise constant, by the names of their types, since their libraries may be absent.
_CONSTANT_NAMES = {
    *("device", "dtype", "ufunc", "_ArrayFunctionDispatcher"),
    *("member_descriptor", "_tuplegetter", "_abc_data", "_HAS_DEFAULT_FACTORY_CLASS"),
}
# Only what these hold can change.
_HOLDERS = (tuple, frozenset, MethodType, CellType, property)
# A step that uses one of these belongs to the main thread, or to its turn.
_BOUND_MODULES = re.compile(r"_?(random|signal|asyncio|sqlite3|greenlet|numpy\.random|torch\.distributed|matplotlib)\b")
_BOUND_NAMES = {
    *("check_cancelled", "progress", "random", "signal", "asyncio", "sqlite3", "distributed", "pyplot", "fork"),
    *("manual_seed", "set_grad_enabled", "set_device", "set_stream", "set_default_device"),
}
# Any step that uses one of these changes the others' surroundings.
_GLOBAL_NAMES = {"chdir", "putenv", "set_default_dtype", "redirect_stdout", "globals", "exec"}
# With these, a handler's method may reach any of its attributes.
_DYNAMIC_NAMES = {"getattr", "setattr", "vars", "__dict__"}
# A handler's methods that run without being named.
_IMPLICIT = {"__getattr__", "__getattribute__", "__call__", "__getitem__", "__setitem__", "__enter__"}
# What dataclass and NamedTuple add to a class, and which only looks like state.
_GENERATED = {"__repr__", "_field_defaults"}
_WRITES = {"STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL"}


def _is_own(path: object) -> bool:
    """Whether a file holds the user's code."""
    if not isinstance(path, str) or path.startswith("<frozen") or os.path.dirname(path) == os.path.dirname(__file__):
        return False
    return not is_installed(path)


class Reach:
    """All that can be reached from some functions or values, through the user's code and anybody's objects."""

    def __init__(self, handler: object, roots: Iterable[object], since: float) -> None:
        self.names: set[str] = set()
        self.writes: set[str] = set()
        self.state: dict[Hashable, str] = {}
        """What can change, in words: objects, the memory of arrays, and files that were written after `since`."""
        self.bound: str | None = None
        """What ties it to the main thread."""
        self.unknown: str | None = None
        """Why it may reach more."""
        self._handler, self._since = handler, since
        classes = [cls for cls in type(handler).__mro__[:-1] if not cls.__module__.startswith(f"{__package__}.")]
        self._packages = {cls.__module__ for cls in classes}
        self._spaces: list[Any] = [vars(handler), *map(vars, classes)]
        self._seen: dict[int, object] = {id(handler): handler}  # which keeps each id its object's
        self._left = [(root, "a value") for root in roots]
        while self._left and not self.unknown:
            self._drain()
            for space in self._spaces:
                self._left += [(space[n], n) for n in self.names & space.keys() if id(space[n]) not in self._seen]
        self.bound = self.bound or min(self.names & _BOUND_NAMES, default=None)
        self.unknown = self.unknown or min(self.names & _GLOBAL_NAMES, default=None)
        self.unknown = self.unknown or min((n for cls in classes for n in _IMPLICIT & vars(cls).keys()), default=None)

    def shared_with(self, other: Reach) -> str | None:
        """Something that one of the two may change under the other."""
        names = self.writes & other.names | other.writes & self.names
        return min(names or (self.state[key] for key in self.state.keys() & other.state.keys()), default=None)

    def _drain(self) -> None:
        while self._left:
            value, name = self._left.pop()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._left += [(held, name) for held in self._visit(value, name)]
            if len(self._seen) > _MOST_OBJECTS:
                self.unknown = "too many objects to check"
                return

    def _visit(self, value: Any, name: str) -> Iterable[object]:
        """Notes a value, and returns what it holds. isinstance would make a lazy proxy load."""
        cls = type(value)
        if issubclass(cls, _CONSTANT) or cls.__name__ in _CONSTANT_NAMES:
            return ()
        if issubclass(cls, (str, PurePath)):
            self._visit_path(str(value))
            return ()
        if issubclass(cls, ModuleType):
            space = object.__getattribute__(value, "__dict__")
            self._note_module(space.get("__name__"))
            if _is_own(space.get("__file__")):
                self._spaces.append(space)
            return ()
        if cls is FunctionType:
            return self._visit_function(value)
        if cls in (staticmethod, classmethod):
            return [value.__func__]
        if cls is BuiltinFunctionType:
            return [value.__self__]
        if issubclass(cls, type):
            return self._visit_class(value)
        if cls.__name__ == "_local":
            self.bound = "threading.local"
        if not issubclass(cls, _HOLDERS):
            self.state[id(value)] = name
        torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
        if torch and issubclass(cls, torch.Tensor):
            if value.layout == torch.strided and cls in (torch.Tensor, torch.nn.Parameter):
                self._note_memory(value.untyped_storage().data_ptr(), name)
            return ()
        if numpy and issubclass(cls, numpy.ndarray):
            self._note_memory(value.ctypes.data, name)
            return [value.base]
        return [cls, *gc.get_referents(value), *(value if cls is dict else ())]

    def _note_memory(self, address: int, name: str) -> None:
        if address:
            self.state["memory", address] = name

    def _note_module(self, module: object) -> None:
        if isinstance(module, str) and _BOUND_MODULES.match(module):
            self.bound = module

    def _visit_path(self, text: str) -> None:
        if len(text) > _MOST_PATH_CHARACTERS or not ("/" in text or "." in text) or not text.strip("./"):
            return
        try:
            if os.stat(text).st_mtime >= self._since:
                self.state[os.path.abspath(text)] = text
        except (OSError, ValueError):
            pass  # it is only text

    def _visit_class(self, cls: type) -> Iterable[object]:
        self._note_module(cls.__module__)
        home = getattr(sys.modules.get(cls.__module__), "__dict__", {})
        if cls in type(self._handler).__mro__ or not (
            cls.__module__ in self._packages or _is_own(home.get("__file__"))
        ):
            return ()
        members = [(name, value) for name, value in vars(cls).items() if name not in _GENERATED]
        return [*cls.__bases__, *(v for name, v in members if not name.startswith("__") or type(v) is FunctionType)]

    def _visit_function(self, function: FunctionType) -> Iterable[object]:
        self._note_module(function.__module__)
        held: list[object] = [function.__closure__]
        if function.__module__ not in self._packages and not _is_own(function.__globals__.get("__file__")):
            return held
        names = self._read(function.__code__, held)
        self.names |= names
        self._left += [(function.__globals__[name], name) for name in names & function.__globals__.keys()]
        self._left += [(sys.modules[name], name) for name in names & sys.modules.keys() & self._imports(function)]
        owners = tuple(cls.__qualname__ + "." for cls in type(self._handler).__mro__)
        if function.__qualname__.startswith(owners):
            self.unknown = self.unknown or min(names & _DYNAMIC_NAMES, default=None)
        return [*held, function.__defaults__, *(function.__kwdefaults__ or {}).values(), *vars(function).values()]

    @staticmethod
    def _imports(function: FunctionType) -> set[str]:
        return {step.argval for step in dis.get_instructions(function) if step.opname == "IMPORT_NAME"}

    def _read(self, code: CodeType, constants: list[object]) -> set[str]:
        """Notes what some code assigns, and returns the names that it mentions."""
        names = {*code.co_names, *code.co_freevars}
        for step in dis.get_instructions(code):
            assigns = step.opname in _WRITES or step.opname == "STORE_DEREF" and step.argval in code.co_freevars
            if assigns and code.co_name != "__init__":  # whose object is new
                self.writes.add(step.argval)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                names |= self._read(constant, constants)
            else:
                constants.append(constant)
        return names

    def mentions(self, *words: str) -> bool:
        """Whether it has one of the words as a name or a string."""
        return any(word in self.names for word in words) or any(
            type(value) is str and value in words for value in self._seen.values()
        )


def repeats_other_ranks(handler: Any) -> bool:
    """Whether a copy has no process group, and takes no share of the work by its rank."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return False
    if sys.modules.keys() & {"mpi4py", "horovod", "jax", "cupyx.distributed", "paddle.distributed"}:
        return False  # these have groups of their own
    try:
        steps = Reach(handler, [handler.preprocess, handler.process], float("inf"))
        setup = Reach(handler, [handler.setup], float("inf"))
    except Exception:  # noqa: BLE001 (a hint must not cost a batch)
        return False
    return not steps.mentions("rank", "world_size", "RANK", "WORLD_SIZE") and not setup.mentions(
        "world_size", "WORLD_SIZE"
    )
