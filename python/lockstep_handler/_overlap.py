"""Running preprocess and postprocess beside process: the threads for it, and the trial that allows it."""

from __future__ import annotations

import contextlib
import contextvars
import random
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from ._sharing import Reach

_T = TypeVar("_T")
SIDE_STEPS = ("preprocess", "postprocess")
_LEAST_SECONDS = 0.001  # for a batch; a quicker step would only lose by changing threads
_FILE_CLOCK_SECONDS = 0.02  # by which a file's time may lag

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


def _random_state() -> list[object]:
    """That of the generators which all threads share."""
    state: list[object] = [random.getstate()]
    if numpy_random := sys.modules.get("numpy.random"):
        state.append(repr([getattr(part, "tobytes", lambda p=part: p)() for part in numpy_random.get_state()]))
    if torch := sys.modules.get("torch"):
        state.append(torch.get_rng_state().tolist())
        if torch.cuda.is_initialized():
            state.append(torch.cuda.get_rng_state().tolist())
    return state


class Trial:
    """Decides which steps run beside process, from two batches that run without overlap and in which they are slow."""

    def __init__(self, handler: Any, steps: list[str]) -> None:
        """`steps` are those of SIDE_STEPS that this rank has."""
        self.allowed = set(steps) if handler.overlap_steps else set()
        self._handler = handler
        self._undecided = steps if handler.overlap_steps is None else []
        self._since = time.time() - _FILE_CLOCK_SECONDS
        self._watching = True
        self._seconds: dict[str, float] = {}
        self._obstacles: dict[str, str] = {}
        self._earlier: dict[str, Reach] = {}  # what the batch before passed from step to step
        self._passed: dict[str, Reach] = {}

    def is_hopeful(self) -> bool:
        """Whether a step overlaps, or may yet."""
        return bool(self.allowed or self._undecided)

    @contextlib.contextmanager
    def watch(self, step: str) -> Iterator[None]:
        """Surrounds a batch's calls of a step."""
        if step not in self._undecided:
            yield
            return
        before = _random_state() if self._watching else None
        began = time.perf_counter()
        yield
        self._seconds[step] = time.perf_counter() - began
        if before and before != _random_state():
            self._obstacles[step] = "it draws from a global random generator"

    def passes(self, step: str, values: object) -> None:
        """Takes what preprocess has made, or what postprocess will get. Memory that comes twice is being reused."""
        if step not in self._undecided or not self._watching:
            return
        try:
            self._passed[step] = now = Reach(self._handler, [values], self._since)
            if step in self._earlier and self._earlier[step].state.keys() & now.state.keys():
                source = "process" if step == "postprocess" else "it"
                self._obstacles[step] = f"{source} returns the same object, memory or file for several batches"
        except Exception as error:  # noqa: BLE001 (the objects are anybody's)
            self._obstacles[step] = f"its values could not be checked: {error}"

    def end_batch(self) -> None:
        """Follows a batch in which process has succeeded."""
        if not self._undecided:
            return
        slow = [step for step in self._undecided if self._seconds.pop(step, 0) >= _LEAST_SECONDS]
        if slow and self._earlier and self._passed:
            self._decide(slow)
        self._earlier, self._passed = self._passed if slow and self._undecided else {}, {}
        self._watching = bool(slow)

    def _decide(self, slow: list[str]) -> None:
        steps = {}
        try:
            for step in ("process", *SIDE_STEPS, "setup"):
                steps[step] = Reach(self._handler, [getattr(self._handler, step)], self._since)
        except Exception as error:  # noqa: BLE001 (the objects are anybody's)
            self._obstacles = dict.fromkeys(slow, f"its state could not be checked: {error}")
        for step in self._undecided:
            obstacle = self._obstacles.get(step) or (self._find_obstacle(step, steps) if "setup" in steps else "")
            if obstacle is None:
                self.allowed.add(step)
            elif step in slow and self._handler.rank == 0:
                print(
                    f"lockstep_handler: {step} does not overlap with process, because {obstacle}; "
                    "set overlap_steps = True in the class if that is safe, or False to hide this",
                    file=sys.stderr,
                )
        self._undecided = []

    def _find_obstacle(self, step: str, steps: dict[str, Reach]) -> str | None:
        if steps[step].bound:
            return f"it uses {steps[step].bound}"
        if any(other.mentions("CUDAGraph", "reduce-overhead", "max-autotune") for other in steps.values()):
            return "a call from another thread would spoil the capture of a CUDA graph"
        for name in ("process", *SIDE_STEPS):
            other = steps[name]
            if other.unknown:
                return f"{name} uses {other.unknown}"
            if name != step and (shared := steps[step].shared_with(other)):
                return f"it shares {shared} with {name}"
            if step in self._passed and (shared := other.shared_with(self._passed[step])):
                return f"its values hold {shared}, which {name} uses"
        return None
