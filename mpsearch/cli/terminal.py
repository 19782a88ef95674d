"""Messages and progress on standard error, results on standard output, and the exit status."""

import json
import logging
import os
import re
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import typer
from rich import progress as bars
from rich.console import Console
from rich.table import Table
from rich.text import Text

from mpsearch.records.errors import InputError, MpsearchError, brief
from mpsearch.system.progress import Progress

FAILED, BAD_INPUT, GOAL_MISSED, INTERRUPTED = 1, 2, 3, 130
_SECONDS_PER_LINE = 10.0
"""Where no bar can be drawn, a stage reports its progress in a line at most this often."""


def plain(text: object, style: str = "") -> Text:
    """Text that is neither markup nor a terminal command, whatever a model's names hold."""
    return Text(re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], str(text)), style)


def make_table(*columns: str) -> Table:
    """A column whose title starts with `>` holds numbers."""
    table = Table(box=None, pad_edge=False)
    for title in columns:
        numeric = title.startswith(">")
        table.add_column(
            plain(title.lstrip(">")), justify="right" if numeric else "left", no_wrap=numeric, overflow="fold"
        )
    return table


class StandardOutputError(OSError):
    """Standard output took no more, which `main` reports."""


@contextmanager
def _printing() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise StandardOutputError(*error.args) from None


class Terminal(Progress, logging.Handler):
    def __init__(self, as_json: bool) -> None:
        logging.Handler.__init__(self, logging.INFO)
        self.as_json = as_json
        self.out = Console(highlight=False, width=None if sys.stdout.isatty() else 160)
        self._err = Console(stderr=True, highlight=False)
        columns = (
            bars.TextColumn("{task.description}"),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeElapsedColumn(),
            bars.TimeRemainingColumn(),
        )
        self._bars = bars.Progress(*columns, console=self._err, transient=True, redirect_stdout=False)
        self._task: bars.TaskID | None = None
        self._title, self._done, self._reported = "", 0, 0.0
        self._started = 0.0
        self._total: int | None = None

    def stage(self, title: str, total: int | None = None) -> None:
        self._title, self._total, self._done = title, total, 0
        self._started = self._reported = time.monotonic()
        if not self._err.is_terminal:
            return self.note(f"{title}...")
        self._bars.start()
        if self._task is not None:
            self._bars.remove_task(self._task)
        self._task = self._bars.add_task(title, total=total)
        return None

    def advance(self) -> None:
        self._done += 1
        total = self._total and max(self._total, self._done)
        if self._task is not None:
            self._bars.update(self._task, completed=self._done, total=total)
        elif time.monotonic() - self._reported >= _SECONDS_PER_LINE:
            self._reported = time.monotonic()
            left = (self._reported - self._started) * ((total or 0) / self._done - 1)
            self.note(f"{self._title}: {self._done}" + f" of at most {total}, up to {left:.0f} s left" * bool(total))

    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        self.note(("Warning: " if warning else "") + record.getMessage().strip(), "yellow" if warning else "")

    def note(self, text: str, style: str = "") -> None:
        self._err.print(plain(text, style), soft_wrap=True)

    def say(self, *items: str | Table, style: str = "") -> None:
        """Results for people. With --json they are left out."""
        self.end_progress()
        with _printing():
            for item in () if self.as_json else items:
                self.out.print(plain(item, style) if isinstance(item, str) else item, soft_wrap=isinstance(item, str))

    def write(self, text: str) -> None:
        """Results for programs, exactly as given."""
        with _printing():
            self.out.file.write(text)

    def document(self, content: Any) -> None:
        if self.as_json:
            self.write(json.dumps(content, indent=2, default=str, allow_nan=False) + "\n")

    def end_progress(self) -> None:
        if self._task is not None:
            self._bars.stop()

    def fail(self, message: str, status: int) -> NoReturn:
        self.end_progress()
        self.note(f"Error: {message}", "red")
        self.document({"error": message, "exit_status": status})
        raise typer.Exit(status)


@contextmanager
def terminal(as_json: bool = False) -> Iterator[Terminal]:
    """Runs a command: shows the log, keeps standard output for results, and turns errors into exit statuses."""
    screen, logger, stdout = Terminal(as_json), logging.getLogger("mpsearch"), sys.stdout
    logger.setLevel(logging.INFO)
    logger.addHandler(screen)
    # What libraries and users' functions print is no result.
    screen.out.file, sys.stdout = stdout, sys.stderr
    try:
        yield screen
    except (typer.Exit, BrokenPipeError, StandardOutputError):
        raise
    except KeyboardInterrupt:
        screen.fail("Interrupted.", INTERRUPTED)
    except MemoryError:
        screen.fail("Out of memory. Use fewer samples or smaller shapes, or a machine with more memory.", FAILED)
    except MpsearchError as error:
        screen.fail(str(error), BAD_INPUT if isinstance(error, InputError) else FAILED)
    except Exception as error:
        if os.environ.get("MPSEARCH_TRACEBACK"):
            traceback.print_exc()
        screen.fail(f"{type(error).__name__}: {brief(error)}. Set MPSEARCH_TRACEBACK=1 to see where.", FAILED)
    finally:
        sys.stdout = stdout
        screen.end_progress()
        logger.removeHandler(screen)
