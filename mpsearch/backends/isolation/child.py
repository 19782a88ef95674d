"""The child process of an engine backend. It answers the requests of `isolation.Child` over its standard streams."""

import ctypes
import importlib
import os
import pickle
import signal
import sys
from pathlib import Path
from typing import Any

from mpsearch.backends.isolation.runtime import Runner, RuntimeSettings
from mpsearch.records.errors import CandidateError, MpsearchError, brief

_PR_SET_PDEATHSIG = 1


class Host:
    """A runtime, and its runners by number."""

    def __init__(self) -> None:
        self._runtime: Any = None
        self._runners: dict[int, Runner] = {}

    def start(self, runtime: str, settings: RuntimeSettings) -> None:
        module, name = runtime.split(":")
        self._runtime = getattr(importlib.import_module(module), name)(settings)

    def runtime(self, method: str, *arguments: Any) -> Any:
        return getattr(self._runtime, method)(*arguments)

    def load(self, number: int, folder: Path) -> None:
        self._runners[number] = self._runtime.load(folder)

    def runner(self, number: int, method: str, *arguments: Any) -> Any:
        return getattr(self._runners[number], method)(*arguments)

    def unload(self, number: int) -> None:
        self._runners.pop(number).close()


def main() -> None:
    if sys.platform == "linux":
        # A parent killed with SIGKILL cannot clean up, and a build in progress would not see the pipe close.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != int(sys.argv[1]):
            return
    # Libraries print to standard output, which must carry replies only.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    host = Host()
    while True:
        try:
            method, arguments = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            reply = getattr(host, method)(*arguments)
        except MpsearchError as error:
            reply = error
        except Exception as error:
            reply = CandidateError(f"{type(error).__name__}: {brief(error)}")
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()


if __name__ == "__main__":
    main()
    # GPU libraries may hang or crash in their exit handlers.
    os._exit(0)
