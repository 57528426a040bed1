"""Where a client's token comes from. It is asked for at each request, so a job can outlive one."""

import codecs
import logging
import os
from collections.abc import Callable
from pathlib import Path

from treevault_schemas.errors import InvalidInput

Token = str | Callable[[], str]
"""A token, or a function that returns the current token."""


def token_source(token: Token | None) -> Callable[[], str]:
    """Take the argument, or else TREEVAULT_TOKEN, or else the file in TREEVAULT_TOKEN_FILE."""
    if callable(token):
        function = token
        return lambda: _checked(function(), "the result of the token function")
    if token is None:
        token = os.environ.get("TREEVAULT_TOKEN", "")
        if not token and (file := os.environ.get("TREEVAULT_TOKEN_FILE")):
            return _TokenFile(Path(file).expanduser().absolute())
    fixed = _checked(token, "a token")
    return lambda: fixed


def read_token_file(file: Path) -> str:
    what = f"the token file {file}"
    try:
        data = file.read_bytes()
    except OSError as error:
        raise InvalidInput(f"{what} cannot be read: {error.strerror}") from None
    if data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InvalidInput(f"{what} starts with a BOM; save it as plain ASCII")
    if not data.strip():
        raise InvalidInput(f"{what} is empty")
    return _checked(data.decode("latin-1"), what)


class _TokenFile:
    def __init__(self, file: Path) -> None:
        self._file, self._token = file, read_token_file(file)
        self._fault = ""

    def __call__(self) -> str:
        try:
            self._token, self._fault = read_token_file(self._file), ""
        except InvalidInput as error:
            # The file is empty or absent for a moment while it is rewritten, so the job goes on.
            if self._fault != str(error):
                logging.getLogger(__name__).warning("%s; its last token stays in use", error)
            self._fault = str(error)
        return self._token


def _checked(token: object, what: str) -> str:
    if not (isinstance(token, str) and token.isascii() and token.strip().isprintable()):
        raise InvalidInput(f"{what} must be one line of printable ASCII characters")
    return token.strip()
