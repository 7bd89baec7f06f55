"""How the package refuses."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def printable(text: str) -> str:
    """Names from a file must not steer the terminal, and a URL must not give away its token."""
    text = re.sub(r"(https?://)(?:[^/\s]*@)?([^\s?\"']*)(\?[^\s\"']*)?", r"\1\2", text)
    return re.sub(r"[\0-\t\v-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


class UserError(ValueError):
    """Something that the user can mend. It is shown without a traceback, with exit code 2."""

    def __str__(self) -> str:
        return printable(super().__str__())


class OtherLayout(UserError):
    """A file that the converter may be able to read."""


@contextmanager
def at(place: str, errors: Any = (ValueError, OSError)) -> Iterator[None]:
    """Put a file's or a row's name before an error."""
    try:
        yield
    except errors as error:
        kind = type(error) if isinstance(error, UserError) else UserError
        raise kind(f"{place}: {error}") from error
