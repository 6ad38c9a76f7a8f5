"""Text for the terminal."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from tabulate import tabulate


def printable(text: Any) -> str:
    """Escapes control codes, so that names from a model cannot control the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], str(text))


def table(rows: Iterable[Sequence[Any]], headers: Sequence[str] = ()) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    return tabulate(cells, headers, "simple" if headers else "plain", disable_numparse=True)


def error_summary(error: BaseException) -> str:
    """Returns the first line of an exception's message, shortened if it is long."""
    return str(error).strip().partition("\n")[0][:400] or repr(error)
