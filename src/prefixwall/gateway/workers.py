"""Works on large bodies in other processes, so that no tenant waits for another's.

A thread would not do. Parsing JSON, writing it, and collecting and freeing its objects each hold
the interpreter's lock from start to end.

A worker reads hostile input, so it is trusted with little. Its environment has no secret, a job's
arguments must have none either, and what it returns is read as plain data.
"""

import asyncio
import atexit
import contextlib
import gc
import logging
import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, NoReturn, TypeVar, cast
from weakref import WeakValueDictionary

from prefixwall.http.refusals import RefusedError

Result = TypeVar("Result")

MAX_WORKERS = 4
# The worst body within both bounds holds the event loop for some 25 ms.
_SMALL_BYTES = 256 * 2**10
_SMALL_COST = 8_000
_COST_OF_A_CONTAINER = 8
# What Python may need in order to start. Any other variable could hold a key.
_INHERITED_VARIABLES = ("LD_LIBRARY_PATH", "PYTHONHOME", "SYSTEMROOT")
# It imports every job's module at once, so that no request waits for that.
_PROGRAM = "from prefixwall.gateway import app, workers; workers.serve_jobs()"

logger = logging.getLogger("prefixwall")


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("a worker may not name code for the gateway to run")


class _Worker:
    def __init__(self) -> None:
        inherited = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
        # Not multiprocessing: its children get this process's memory or its environment.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=inherited | {"PYTHONPATH": os.pathsep.join(sys.path)},
            # Out of reach of Ctrl-C, so that the server can drain. It ends when its input does.
            start_new_session=True,
        )
        self._jobs = cast(IO[bytes], self._process.stdin)
        self._outcomes = cast(IO[bytes], self._process.stdout)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def call(self, job: Callable[..., object], arguments: object) -> Any:
        """What `_outcome` gives. Long bytes go through the pipes without the lock held."""
        pickle.dump((job, arguments), self._jobs)
        self._jobs.flush()
        return _PlainData(self._outcomes).load()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._outcomes.close()
        with contextlib.suppress(OSError):
            self._jobs.close()


class Workers:
    """Starts processes as they are needed. A tenant has the use of one at a time."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(MAX_WORKERS, "prefixwall-body")
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._lock = threading.Lock()
        self._idle: list[_Worker] = []
        self._busy = 0

    async def run(self, tenant: str, job: Callable[..., Result], *arguments: object) -> Result:
        """The job and its arguments must be picklable, and its result of built-in types."""
        async with self._turns.setdefault(tenant, asyncio.Lock()):
            try:
                ending, value = await asyncio.get_running_loop().run_in_executor(
                    self._threads, self._call, job, arguments
                )
            except (OSError, EOFError, pickle.UnpicklingError) as error:
                logger.error("A process for large bodies failed: %s.", type(error).__name__)
                message = "The body could not be processed. Try again."
                raise RefusedError(503, "worker_failed", message) from None
        if ending == "refused":
            raise RefusedError(*value)
        if ending == "failed":
            logger.error("%s", value)
            raise RefusedError(500, "internal_error", "The body could not be processed.")
        return cast(Result, value)

    def close(self) -> None:
        self._threads.shutdown()
        while self._idle:
            self._idle.pop().close()

    def _call(self, job: Callable[..., object], arguments: object) -> Any:
        worker = self._take()
        try:
            return worker.call(job, arguments)
        except BaseException:
            # Half a message may be left in a pipe, and must never be read as another's answer.
            worker.close()
            raise
        finally:
            with self._lock:
                self._busy -= 1
                self._idle.append(worker)

    def _take(self) -> _Worker:
        with self._lock:
            for dead in [worker for worker in self._idle if not worker.is_alive]:
                self._idle.remove(dead)
                dead.close()
            # Keep a second worker ready, so that the next tenant does not wait for one to start.
            while len(self._idle) < min(2, MAX_WORKERS - self._busy):
                self._idle.insert(0, _Worker())
            self._busy += 1
            return self._idle.pop()


pool = Workers()
atexit.register(pool.close)


def is_small(raw: bytes) -> bool:
    """Whether parsing it is quick. Brackets and commas in strings count too, which does no harm."""
    if len(raw) > _SMALL_BYTES:
        return False
    containers = raw.count(b"[") + raw.count(b"{")
    return raw.count(b",") + _COST_OF_A_CONTAINER * containers <= _SMALL_COST


def serve_jobs() -> None:
    """A worker's life: it reads jobs from its input until that ends, and writes outcomes."""
    # On a busy machine the server's event loop must win the processor, or every tenant waits.
    if hasattr(os, "nice"):
        os.nice(10)
    # The outcomes get a descriptor of their own, so that a stray print cannot corrupt them.
    outcomes = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    # Each of these means that the server has gone.
    with contextlib.suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            # No variable holds the job, so an idle worker keeps no tenant's body.
            pickle.dump(_outcome(*pickle.load(sys.stdin.buffer)), outcomes)
            outcomes.flush()


def _outcome(job: Callable[..., object], arguments: tuple[object, ...]) -> tuple[str, object]:
    # Parsed JSON has no cycles, and the search for them can take longer than the parse.
    gc.disable()
    try:
        return "done", job(*arguments)
    except RefusedError as refusal:
        return "refused", (refusal.status, refusal.code, refusal.message, refusal.param)
    except Exception as error:
        # Without the error's message, which may quote the body.
        frames = "".join(traceback.format_tb(error.__traceback__))
        return "failed", f"{type(error).__name__} while working on a body:\n{frames}"
    finally:
        gc.enable()
