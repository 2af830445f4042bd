"""Running preprocess and postprocess beside process: the threads for it, and the hint that suggests it."""

from __future__ import annotations

import contextlib
import contextvars
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

_T = TypeVar("_T")
SIDE_STEPS = ("preprocess", "postprocess")
_HINT_SECONDS, _HINT_SHARE = 3, 0.2  # of the batches' time, in the side steps

_thread = threading.local()


def is_beside() -> bool:
    """Whether this is the thread of a Lane."""
    return hasattr(_thread, "beside")


def _torch_modes() -> Callable[[contextlib.ExitStack], None]:
    """Takes what PyTorch keeps for each thread, and returns a function that gives it to another."""
    torch: Any = sys.modules.get("torch")
    if torch is None:
        return lambda _: None
    grad, inference, threads = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_num_threads()
    stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
    device = torch.get_default_device() if hasattr(torch, "get_default_device") else torch.empty(0).device
    try:
        casts = {kind: torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)}
    except TypeError:  # before PyTorch 2.4
        casts = {"cuda": torch.get_autocast_gpu_dtype()} if torch.is_autocast_enabled() else {}
        casts |= {"cpu": torch.get_autocast_cpu_dtype()} if torch.is_autocast_cpu_enabled() else {}

    def enter(stack: contextlib.ExitStack) -> None:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        # On one stream, the steps' kernels need no events between them. A needless set_device would make a context.
        if stream is not None and torch.cuda.current_stream() != stream:
            torch.cuda.set_device(stream.device)
            torch.cuda.set_stream(stream)
        if device.type != "cpu":
            stack.enter_context(device)
        stack.enter_context(torch.inference_mode(inference))
        stack.enter_context(torch.set_grad_enabled(grad))
        for kind, dtype in casts.items():
            stack.enter_context(torch.autocast(kind, dtype))

    return enter


class Lane:
    """A thread that makes one step's calls in order, each with the modes of the thread that asked for it."""

    def __init__(self, step: str) -> None:
        self._pool = ThreadPoolExecutor(1, step)

    def submit(self, call: Callable[..., _T], *arguments: Any) -> Future[_T]:
        enter_modes, context = _torch_modes(), contextvars.copy_context()

        def run() -> _T:
            _thread.beside = True
            with contextlib.ExitStack() as stack:
                enter_modes(stack)
                return context.run(call, *arguments)

        return self._pool.submit(run)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


class Hint:
    """Suggests overlap_steps, once, to a handler that spends much of its time in preprocess and postprocess."""

    def __init__(self, handler: object, base: type, steps: list[str]) -> None:
        """`steps` are those of SIDE_STEPS that count. A handler that sets overlap_steps, even to False, has chosen."""
        owners = [handler, *(cls for cls in type(handler).__mro__ if cls is not base)]
        self._steps = [] if any("overlap_steps" in vars(owner) for owner in owners) else steps
        self._side_seconds = self._seconds = 0.0

    @contextlib.contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Surrounds a batch's calls of a step."""
        began = time.perf_counter()
        yield
        if name in self._steps:
            self._side_seconds += time.perf_counter() - began

    @contextlib.contextmanager
    def batch(self) -> Iterator[None]:
        """Surrounds a batch."""
        began = time.perf_counter()
        try:
            yield
        finally:
            self._seconds += time.perf_counter() - began
        if self._steps and self._side_seconds > max(_HINT_SECONDS, _HINT_SHARE * self._seconds):
            print(
                f"lockstep_handler: {self._side_seconds / self._seconds:.0%} of the handler's time goes to "
                f"{' and '.join(self._steps)}. Set overlap_steps = True in the class to do that beside process, "
                "if the steps share no state, scratch files or random generator, and preprocess and postprocess "
                "run no collectives and need no main thread. Set it to False to hide this",
                file=sys.stderr,
            )
            self._steps = []
