"""The user's own code that a handler has loaded, by which a resumed job notices an edit."""

from __future__ import annotations

import hashlib
import os
import sys
import sysconfig
from types import ModuleType
from typing import Any

_HELPER = __name__.partition(".")[0]
_LIBRARY = os.path.join(os.path.realpath(sysconfig.get_path("stdlib")), "")


def _globals(module: object) -> dict[str, Any]:
    """What a module holds. Asking the module itself would make a lazy one load."""
    if not issubclass(type(module), ModuleType):
        return {}
    names: dict[str, Any] = object.__getattribute__(module, "__dict__")
    return names


def _package(name: object) -> str:
    return str(name).partition(".")[0]


def _digest(path: str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def _is_installed(path: object) -> bool:
    """Whether a file is Python's, or an installed library's."""
    if not isinstance(path, str):
        return False
    parts = path.split(os.sep)
    return "site-packages" in parts or "dist-packages" in parts or os.path.realpath(path).startswith(_LIBRARY)


class OwnModules:
    """Finds the loaded modules that are neither Python's nor installed, and those of the handler's own package."""

    def __init__(self, handler: object) -> None:
        self._handler = handler
        self._main = _globals(sys.modules.get("__main__"))
        self._packages = {_package(type(handler).__module__), _package(self._main.get("__package__"))}
        self._seen: set[str] = set()
        self._unreported: dict[str, str] = {}
        self._count = 0  # of sys.modules, at the last scan
        self.scan()

    def _is_own(self, name: object, path: str) -> bool:
        package = _package(name)
        if package == _HELPER:
            return False
        if package in self._packages:
            return True
        # A library may generate code in a cache, under its own name.
        root = _globals(sys.modules.get(package)).get("__file__")
        return not _is_installed(path) and not _is_installed(root)

    def scan(self) -> None:
        """Digests the modules that are new. The sooner after their import, the less can an edit come between."""
        self._count = len(sys.modules)
        # One that importlib has loaded from a path is known only to whoever holds it.
        for module in [*sys.modules.copy().values(), *self._main.copy().values(), *vars(self._handler).copy().values()]:
            names = _globals(module)
            path = names.get("__file__")
            if not isinstance(path, str) or path in self._seen:
                continue
            self._seen.add(path)
            if self._is_own(names.get("__name__"), path) and os.path.isfile(path):
                self._unreported[os.path.abspath(path)] = _digest(path)

    def take(self) -> dict[str, str]:
        """The SHA-256 of each module that no earlier call returned, by path. It is quick if nothing was imported."""
        if len(sys.modules) != self._count:
            self.scan()
        taken, self._unreported = self._unreported, {}
        return taken
