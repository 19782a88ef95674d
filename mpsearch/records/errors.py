"""The exceptions of mpsearch. A message names the file or node, the cause and the fix."""

import difflib
import re
from collections.abc import Iterable, Sequence


class MpsearchError(Exception):
    """Root of every error that mpsearch raises on purpose. Exit status 1."""

    def __init__(self, *texts: object) -> None:
        # A database URL may have been given in place of any path or value that a message quotes.
        super().__init__(*(hide_passwords(text) if isinstance(text, str) else text for text in texts))


class InputError(MpsearchError):
    """The model, samples, options or manifest cannot be used as given. Exit status 2."""


class BackendUnavailableError(InputError):
    """The backend cannot run on this machine. Exit status 2."""


class SetupError(BackendUnavailableError):
    """A cause and its fix, which `mpsearch doctor` reports apart."""

    def __init__(self, cause: str, fix: str) -> None:
        super().__init__(cause, fix)
        self.cause, self.fix = cause.removesuffix("."), fix

    def __str__(self) -> str:
        return f"{self.cause}. {self.fix}"


class CandidateError(MpsearchError):
    """One candidate did not build or run. A search records it and goes on."""


def is_url(text: str) -> bool:
    """Tells a URL from a path, even after pathlib has made one slash of its two."""
    return bool(re.match(r"[A-Za-z][\w+]+:/", text))


def hide_passwords(text: str) -> str:
    return re.sub(
        r"(\b\w[\w+]+:/+[^\s:/]*:)(?!PASSWORD@)\S*(?=@)|(password=)[^\s&']+",
        lambda match: f"{match[1] or match[2]}***",
        text,
    )


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the nearest known word; empty if none is near."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=0.5)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few names for a message, and how many more there are."""
    words = [str(name) for name in names]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")


def first_flags(flags: Sequence[str], most: int = 4) -> str:
    return " ".join(flags[:most]) + " and so on" * (len(flags) > most)


def brief(error: BaseException, most: int = 500) -> str:
    """A library's error as one line of bounded length."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= most else f"{text[: most // 2]} ... {text[-most // 2 :]}"
