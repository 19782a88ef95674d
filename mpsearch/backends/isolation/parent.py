"""Runs a runtime in a child process, so that a crash, a hang or a full GPU costs one candidate and no more."""

import logging
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import IO, Any, TypeVar

from mpsearch.backends.isolation.runtime import RuntimeSettings
from mpsearch.backends.nvidia import device_variables
from mpsearch.records.errors import CandidateError, MpsearchError
from mpsearch.records.measurement import Environment
from mpsearch.system.progress import Deadline

_ENDED = object()
_START_SECONDS = 120.0
_FROM_OUTSIDE = ("SIGKILL", "SIGTERM", "SIGINT", "SIGHUP")
T = TypeVar("T")
log = logging.getLogger(__name__)


class ChildLostError(CandidateError):
    """The child crashed or was stopped, which says nothing about the candidate's numbers."""


class ChildKilledError(ChildLostError):
    """A signal from outside ended the child, such as a user's or that of the out-of-memory killer."""


class ChildTimeoutError(ChildLostError):
    """The child gave no answer in time."""


def once_more_if_killed(action: Callable[[], T]) -> T:
    """Repeats `action` once if its child was killed from outside, which is no fault of the candidate."""
    try:
        return action()
    except ChildKilledError as error:
        log.warning("Trying once more, since %s.", error)
        return action()


@dataclass(frozen=True)
class ChildSpec:
    runtime: str
    """`module:Class` of a `Runtime`."""
    settings: RuntimeSettings
    device: int = 0
    time_limit: float = 1800.0
    """The seconds that any one request may take."""


class Child:
    """Starts on the first request, and again after any failure. One thread uses it at a time."""

    def __init__(self, spec: ChildSpec, deadline: Deadline | None = None) -> None:
        self.spec, self._deadline = spec, deadline or Deadline()
        self.generation = 0
        """Rises with each close: what was loaded before is gone."""
        self._process: subprocess.Popen[bytes] | None = None

    def request(self, method: str, *arguments: Any) -> Any:
        """Calls a method of `child.Host`. Raises what it raises, ChildLostError, or OutOfTimeError."""
        try:
            if self._process is None:
                self._start()
                self._exchange("start", (self.spec.runtime, self.spec.settings), _START_SECONDS)
            starting = arguments[:1] == ("environment",)
            return self._exchange(method, arguments, _START_SECONDS if starting else self.spec.time_limit)
        except BaseException:
            # After a CUDA error the context is unusable, so no child outlives a failure.
            self.close()
            raise

    def close(self) -> None:
        if process := self._process:
            self._process = None
            self.generation += 1
            process.kill()
            process.wait()
            with suppress(OSError):
                self._requests.close()
            self._log.close()

    def _start(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        paths = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        environment = os.environ | device_variables(self.spec.device) | paths
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "mpsearch.backends.isolation.child", str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environment,
            start_new_session=True,  # Ctrl-C is the parent's to handle.
        )
        assert self._process.stdin and self._process.stdout
        self._requests: IO[bytes] = self._process.stdin
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=_read_replies, args=(self._process.stdout, self._replies), daemon=True).start()

    def _exchange(self, method: str, arguments: tuple[Any, ...], limit: float) -> Any:
        with suppress(BrokenPipeError):
            pickle.dump((method, arguments), self._requests, pickle.HIGHEST_PROTOCOL)
            self._requests.flush()
        started = time.monotonic()
        while time.monotonic() - started < limit:
            self._deadline.check()
            with suppress(queue.Empty):
                reply = self._replies.get(timeout=0.05)
                if reply is _ENDED:
                    raise self._death()
                if isinstance(reply, MpsearchError):
                    raise reply
                return reply
        raise ChildTimeoutError(
            f"the backend gave no answer in {limit:g} s, and was stopped; --trial-timeout sets that"
        )

    def _death(self) -> ChildLostError:
        assert self._process
        status = self._process.wait()
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 300))
        last = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        hint = ", as when memory runs out" if status == -9 else f"; its last words: {last}" if last else ""
        killed = status < 0 and signal.Signals(-status).name in _FROM_OUTSIDE
        return (ChildKilledError if killed else ChildLostError)(f"the backend's process {how}{hint}")


def _read_replies(pipe: IO[bytes], replies: "queue.SimpleQueue[Any]") -> None:
    with pipe, suppress(EOFError, pickle.UnpicklingError):
        while True:
            replies.put(pickle.load(pipe))
    replies.put(_ENDED)


def probe(spec: ChildSpec, deadline: Deadline | None = None) -> Environment:
    """Has a new child show that its runtime works. Raises BackendUnavailableError or CandidateError if not."""
    with closing(Child(spec, deadline)) as child:
        environment: Environment = child.request("runtime", "environment")
    return environment
