"""How the extras and the commands refuse."""

import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class UserError(Exception):
    """Something the user can mend. Shown without a traceback, with exit code 2."""


class OtherLayout(UserError):
    """A file that the converter may be able to read."""


@contextmanager
def blame(what: str, errors: Any = Exception, remedy: str = "", in_user_code: bool = False) -> Iterator[None]:
    """Turn `errors` into a UserError that says what was being done."""
    try:
        yield
    except errors as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        for file, line, _, _ in traceback.extract_tb(error.__traceback__) if in_user_code else ():
            if not file.startswith((sys.prefix, sys.base_prefix, "<")) and "rlhf_tools" not in file:
                cause = f"{error!r} at {file}, line {line}"
        raise UserError(f"{what}: {cause}. {remedy}".strip()) from error
