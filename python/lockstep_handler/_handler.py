"""The steps of a handler, and the loop that calls them."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from ._modules import OwnModules
from ._pipe import MOST_LINE_BYTES, Pipe, encode, leave_signals_to_the_rank
from ._steps import find_mistake

_MOST_ERROR_CHARACTERS = 16 << 10  # the rank keeps no more
_MOST_PROGRESS_BYTES = 64 << 10  # likewise


class InvalidItem(Exception):
    """Raise it for an item that can never succeed. Its text is all that the user sees, and no server tries again."""


class Cancelled(BaseException):
    """Raised on all ranks by Handler.check_cancelled. Let it pass."""


class _Files(dict[str, Path]):
    def __missing__(self, name: str) -> Path:
        raise KeyError(
            f"no file {name!r} is declared, only {sorted(self)}; "
            "declare it in the pipeline's stage, or with --handler-input or --handler-output"
        )


@dataclass
class Item:
    """One line of the input, or one stage of a task."""

    id: str
    params: dict[str, Any]
    inputs: dict[str, Path]
    """Files to read, by name."""
    outputs: dict[str, Path]
    """Files that must exist when the batch ends, by name."""


def _item(sent: dict[str, Any]) -> Item:
    def paths(files: dict[str, str]) -> _Files:
        return _Files({name: Path(path) for name, path in files.items()})

    return Item(sent["id"], sent["params"], paths(sent["inputs"]), paths(sent["outputs"]))


def _is_fatal(error: BaseException) -> bool:
    """Whether the process must be replaced. After an illegal access or a device's assert, every CUDA call fails."""
    return isinstance(error, SystemExit) or isinstance(error, RuntimeError) and "CUDA error" in str(error)


def _clip(text: str) -> str:
    half = _MOST_ERROR_CHARACTERS // 2
    return text if len(text) <= _MOST_ERROR_CHARACTERS else f"{text[:half]} [...] {text[-half:]}"


def _failure(error: BaseException) -> dict[str, Any]:
    if isinstance(error, InvalidItem):
        return {"error": _clip(str(error)), "invalid": True}
    return {"error": _clip(f"{type(error).__name__}: {error}\n{traceback.format_exc().rstrip()}")}


def _item_failure(error: Exception) -> dict[str, Any]:
    if _is_fatal(error):
        raise error
    return _failure(error)


def _check_results(results: object, items: int) -> None:
    if not isinstance(results, Sized) or isinstance(results, (str, bytes, Mapping)):
        raise TypeError(f"process must return a list with a result for each item, not a {type(results).__name__}")
    if len(results) != items:
        raise ValueError(f"process returned {len(results)} results for {items} items")


class Handler:
    """A model. Override the steps that it needs. Every rank gets the same items in the same order."""

    rank = int(os.environ.get("RANK", "0"))
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    world_size = int(os.environ.get("WORLD_SIZE", "1"))
    __serving = False  # setup may call process, to warm up

    def setup(self) -> None:
        """Loads the model. It runs once on every rank, and an exception ends the job."""

    def preprocess(self, item: Item) -> Any:
        """Prepares an item on every rank, with no collectives. An exception on any rank fails the item on all."""
        return item.params

    def process(self, batch: list[Any]) -> Sequence[Any] | None:
        """Runs the prepared items on every rank, and returns a result for each. Only those of rank 0 are used.

        After an exception the items of a batch run again one at a time, and the one that raises it fails.
        """
        return batch

    def postprocess(self, item: Item, result: Any) -> Any:
        """Writes an item's files and returns its output, as JSON. It runs on rank 0 only."""
        return result

    def progress(self, **fields: Any) -> None:
        """Tells a server how far the batch has come, as in progress(step=3, steps=50). That of rank 0 counts."""
        if self.rank != 0 or not self.__serving:
            return
        for name, value in fields.items():
            try:
                encode(value)
            except (TypeError, ValueError):  # such as a loss of NaN, which must not cost the batch
                fields[name] = str(value)
        if len(encode(fields)) > _MOST_PROGRESS_BYTES:
            fields = {"error": f"the progress is over {_MOST_PROGRESS_BYTES >> 10} KiB"}
        self.__pipe.send(encode({"type": "progress", "progress": fields}))

    def check_cancelled(self) -> None:
        """Raises Cancelled on all ranks at once if the whole batch is cancelled.

        It is for process, and waits for the other ranks, which must call it equally often.
        """
        if self.__serving and all(self.__check([])):
            raise Cancelled

    def serve(self) -> None:
        """Runs the handler until the job ends."""
        if getattr(sys.modules.get("__mp_main__"), "__name__", "") == "__mp_main__":
            return  # multiprocessing runs the script again in each process that it spawns
        self.__pipe = pipe = Pipe()
        leave_signals_to_the_rank()
        try:
            modules = OwnModules(self) if os.environ.pop("LOCKSTEP_REPORT_MODULES", None) else None
            self.setup()
            if modules:
                modules.scan()
            mistake = find_mistake(self, Handler)
        except (Exception, SystemExit):
            self.__fail_to_start(_clip(traceback.format_exc().rstrip()), invalid=False)
        if mistake:
            self.__fail_to_start(mistake, invalid=True)
        pipe.send('{"type":"ready"}')
        self.__serving = True
        while (request := pipe.receive()) is not None:
            try:
                answer = '{"type":"done","items":[' + ",".join(self.__run(list(map(_item, request["items"])))) + "]}"
            except Cancelled:
                answer = '{"type":"done"}'
            except (Exception, SystemExit) as error:  # an exit would wait for threads and children, maybe for ever
                answer = encode({"type": "error", "fatal": _is_fatal(error), **_failure(error)})
            if modules and (files := modules.take()):
                pipe.send(encode({"type": "modules", "files": files}))
            pipe.send(answer)

    def __fail_to_start(self, cause: str, invalid: bool) -> NoReturn:
        self.__pipe.send(encode({"type": "error", "error": cause, "invalid": invalid}))
        self.__pipe.receive()  # an exit would fail the other ranks' collectives, and hide the cause among echoes
        raise SystemExit(1) from None

    def __check(self, outcomes: list[dict[str, Any]]) -> list[bool]:
        """Which items have failed on any rank, or are cancelled."""
        self.__pipe.send(encode({"type": "check", "items": outcomes}))
        reply = self.__pipe.receive()
        if reply is None:  # the job has ended
            raise Cancelled
        dropped: list[bool] = reply["dropped"]
        return dropped

    def __run(self, items: list[Item]) -> list[str]:
        """The outcome of each item, as JSON."""
        prepared: dict[int, Any] = {}
        outcomes: list[dict[str, Any]] = [{} for _ in items]
        for i, item in enumerate(items):
            try:
                prepared[i] = self.preprocess(item)
            except Exception as error:
                outcomes[i] = _item_failure(error)
        if getattr(self.preprocess, "__func__", None) is not Handler.preprocess:  # which cannot fail
            dropped = self.__check(outcomes)
            prepared = {i: value for i, value in prepared.items() if not dropped[i]}
        results = self.process(list(prepared.values())) if prepared else None
        if self.rank != 0:
            return []
        answers = ["{}"] * len(items)
        for place, i in enumerate(prepared):
            try:
                if results is not None:
                    _check_results(results, len(prepared))
                answers[i] = encode({"output": self.postprocess(items[i], None if results is None else results[place])})
                if len(answers[i]) > MOST_LINE_BYTES:  # the rank would take it for a crash, and load the model again
                    raise ValueError(f"the output is over {MOST_LINE_BYTES >> 20} MiB; put large results in files")
            except Exception as error:
                answers[i] = encode(_item_failure(error))
        return answers
