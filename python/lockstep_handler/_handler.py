"""The steps of a handler, and the loop that calls them."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from collections.abc import Mapping, Sequence, Sized
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from ._modules import OwnModules
from ._overlap import SIDE_STEPS, Hint, Lane, is_beside
from ._pipe import MOST_LINE_BYTES, Pipe, encode, leave_signals_to_the_rank
from ._steps import find_mistake, repeats_other_ranks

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


def _batch_failure(error: BaseException) -> str:
    return encode({"type": "error", "fatal": _is_fatal(error), **_failure(error)})


def _check(pipe: Pipe, outcomes: list[dict[str, Any]]) -> list[bool]:
    """Which items have failed on any rank, or are cancelled."""
    pipe.send(encode({"type": "check", "items": outcomes}))
    reply = pipe.receive()
    if reply is None:  # the job has ended
        raise Cancelled
    dropped: list[bool] = reply["dropped"]
    return dropped


class Handler:
    """A model. Override the steps that it needs. Every rank gets the same items in the same order."""

    rank = int(os.environ.get("RANK", "0"))
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    world_size = int(os.environ.get("WORLD_SIZE", "1"))
    overlap_steps: bool = False
    """Whether preprocess and postprocess run in threads beside process.

    The steps must then share no state, scratch files or random generator, and those two must run no collectives
    and need no main thread.
    """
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
        if self.rank != 0 or not self.__serving or is_beside():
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
        if self.__serving and not is_beside() and all(_check(self.__pipe, [])):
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
        self.__serving = True
        _Loop(self, pipe, modules).run()

    def __fail_to_start(self, cause: str, invalid: bool) -> NoReturn:
        self.__pipe.send(encode({"type": "error", "error": cause, "invalid": invalid}))
        self.__pipe.receive()  # an exit would fail the other ranks' collectives, and hide the cause among echoes
        raise SystemExit(1) from None


@dataclass
class _Prepared:
    """An item after preprocess."""

    item: Item
    value: Any
    failure: dict[str, Any]


class _Loop:
    """Answers a rank's batches. Only process and the reading of the pipe are sure to be on the caller's thread."""

    def __init__(self, handler: Handler, pipe: Pipe, modules: OwnModules | None) -> None:
        self._handler, self._pipe, self._modules = handler, pipe, modules
        self._answering = threading.Lock()
        # An older rank would take the newer keys for garbage.
        understood = os.environ.pop("LOCKSTEP_OVERLAP", None) is not None
        steps = SIDE_STEPS if handler.rank == 0 else SIDE_STEPS[:1]
        own = [step for step in steps if understood and self._has(step)]
        self._beside = own if handler.overlap_steps else []
        self._hint = Hint(handler, Handler, own if handler.rank == 0 and not self._beside else [])
        self._may_repeat = understood and handler.rank == 0 and handler.world_size > 1
        self._before, self._after = map(Lane, SIDE_STEPS)
        self._ahead: dict[int, Future[_Prepared]] = {}  # by key
        self._behind: Future[None] | None = None  # the last batch's postprocess

    def _has(self, step: str) -> bool:
        return getattr(getattr(self._handler, step), "__func__", None) is not getattr(Handler, step)

    def run(self) -> None:
        self._pipe.send('{"type":"ready","overlap":true}' if self._beside else '{"type":"ready"}')
        while (request := self._pipe.receive()) is not None:
            try:
                with self._hint.batch():
                    self._run_batch(request["items"], request.get("next", []))
            except Cancelled:
                self._end_batch(self._done())
            except (Exception, SystemExit) as error:  # an exit would wait for threads and children, maybe for ever
                self._end_batch(_batch_failure(error))
        self._before.close()
        self._after.close()

    def _send(self, answer: str) -> None:
        with self._answering:
            if self._modules and (files := self._modules.take()):
                self._pipe.send(encode({"type": "modules", "files": files}))
            self._pipe.send(answer)

    def _catch_up(self) -> None:
        behind, self._behind = self._behind, None
        if behind:
            behind.result()

    def _end_batch(self, answer: str) -> None:
        self._catch_up()
        self._send(answer)

    def _done(self, answers: Sequence[str] = (), **flags: bool) -> str:
        raised = "".join(f'"{name}":true,' for name, value in flags.items() if value)
        return f'{{"type":"done",{raised}"items":[{",".join(answers)}]}}'

    def _run_batch(self, sent: list[dict[str, Any]], coming: list[dict[str, Any]]) -> None:
        batch = self._prepare_batch(sent, coming)
        live = list(range(len(batch)))
        if batch and self._has("preprocess"):  # or else it cannot fail
            dropped = _check(self._pipe, [prepared.failure for prepared in batch])
            live = [i for i in live if not dropped[i]]
        if not live:
            self._end_batch(self._done())
            return
        results = self._handler.process([batch[i].value for i in live])
        repeats = self._may_repeat and repeats_other_ranks(self._handler, Handler)
        self._may_repeat = False
        items = [prepared.item for prepared in batch]
        self._catch_up()
        if coming and "postprocess" in self._beside:
            self._send(self._done(later=True, repeats=repeats))
            self._behind = self._after.submit(self._finish_later, items, live, results)
            return
        answers: list[str] = []
        if self._handler.rank == 0:
            with self._hint.step("postprocess"):
                answers = self._finish(items, live, results)
        self._send(self._done(answers, repeats=repeats))

    def _prepare_batch(self, sent: list[dict[str, Any]], coming: list[dict[str, Any]]) -> list[_Prepared]:
        """Prepares a batch unless that was done ahead, and starts on the next."""
        if "preprocess" not in self._beside:
            with self._hint.step("preprocess"):
                return [self._prepare(one) for one in sent]
        begun, self._ahead = self._ahead, {}
        for key in begun.keys() - {one["key"] for one in sent + coming}:  # cancelled, or given to another replica
            begun[key].cancel()
        for one in sent + coming:
            self._ahead[one["key"]] = begun.get(one["key"]) or self._before.submit(self._prepare, one)
        return [future.result() for future in [self._ahead.pop(one["key"]) for one in sent]]

    def _prepare(self, sent: dict[str, Any]) -> _Prepared:
        item = _item(sent)
        try:
            return _Prepared(item, self._handler.preprocess(item), {})
        except Exception as error:
            return _Prepared(item, None, _item_failure(error))

    def _finish(self, items: list[Item], live: list[int], results: Sequence[Any] | None) -> list[str]:
        """The outcome of each item, as JSON. `live` has the places of those that process got."""
        answers = ["{}"] * len(items)
        for place, i in enumerate(live):
            try:
                if results is not None:
                    _check_results(results, len(live))
                output = self._handler.postprocess(items[i], None if results is None else results[place])
                answers[i] = encode({"output": output})
                if len(answers[i]) > MOST_LINE_BYTES:  # the rank would take it for a crash, and load the model again
                    raise ValueError(f"the output is over {MOST_LINE_BYTES >> 20} MiB; put large results in files")
            except Exception as error:
                answers[i] = encode(_item_failure(error))
        return answers

    def _finish_later(self, items: list[Item], live: list[int], results: Sequence[Any] | None) -> None:
        try:
            self._send('{"type":"finished","items":[' + ",".join(self._finish(items, live, results)) + "]}")
        except BaseException as error:  # any other error would be put down to the batch in hand
            self._pipe.send(encode({"type": "error", "fatal": True, **_failure(error)}))
