"""Opens an input file once, so that a pipe works too, and reads no more of it than the limits allow."""

import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from ascmm.errors import InputError
from ascmm.shapes.coverage import Coverage

MAX_ROWS = 1_000_000  # before equal ones merge; a profile's repeated calls are one row
MAX_TABLE_BYTES = 256 * 2**20
MAX_LINE_CHARACTERS = 2**20
MAX_DOCUMENT_CHARACTERS = 4 * 2**20  # YAML and JSON, which are held whole
HEAD_CHARACTERS = 2**16
NOT_TEXT = "the file is not UTF-8 text; save it with the encoding UTF-8 (from a spreadsheet, as CSV UTF-8)"
COMMENT = re.compile(r"#(?![,;\t]|N/A|[A-Z/0]+[!?])")  # not a column of row numbers, or a formula's #REF!
YAML_LINE = re.compile(r"""\s*(---|%YAML|-(\s|$)|[\[{]|["']?\w+["']?\s*:)""")


class SkipRow(Exception):
    """Why a row is left out of the list. Raise it inside `TextFile.at`."""


class TextFile:
    """A file whose `head` tells its format. Then read it by `text`, `json`, `lines` or `stream_lines`, once."""

    def __init__(self, path: Path, stream: TextIO) -> None:
        self.path = path
        self._stream = stream
        self.head = stream.read(HEAD_CHARACTERS) + stream.readline(MAX_LINE_CHARACTERS)
        if "\0" in self.head:
            raise error_at(path, None, NOT_TEXT)
        numbered = enumerate(self.head.split("\n"), start=1)
        content = ((number, line) for number, line in numbered if line.strip() and not COMMENT.match(line.strip()))
        self.first_lines = dict(islice(content, 100))  # by number, without blank lines and comments
        self.skipped_rows: Counter[str] = Counter()  # by reason
        self.first_skipped_line: dict[str, int] = {}
        self.coverage: list[Coverage] = []

    def skip(self, reason: str, line: int, rows: int = 1) -> None:
        self.skipped_rows[reason] += rows
        self.first_skipped_line.setdefault(reason, line)

    @contextmanager
    def at(self, line: int, rows: int = 1) -> Iterator[None]:
        """Read one row in this block: an InputError gets its place, and a SkipRow is counted."""
        try:
            with located(self.path, line):
                yield
        except SkipRow as reason:
            self.skip(str(reason), line, rows)

    def text(self, limit_characters: int = MAX_DOCUMENT_CHARACTERS) -> str:
        text = self.head + self._stream.read(limit_characters)
        if len(text) > limit_characters:
            raise error_at(self.path, None, f"the file is over the limit of {limit_characters >> 20} MiB for its kind")
        return text

    def json(self, limit_characters: int = MAX_DOCUMENT_CHARACTERS) -> dict[str, Any]:
        text = self.text(limit_characters)
        try:
            document = json.loads(text)
        except json.JSONDecodeError as error:
            raise error_at(self.path, error.lineno, f"not valid JSON: {error.msg}") from None
        except (RecursionError, ValueError):
            raise error_at(self.path, None, "the JSON is nested too deeply, or a number is too long") from None
        if not isinstance(document, dict):
            raise error_at(self.path, None, "expected a JSON object")
        return document

    def lines(self, *, after: int = 0) -> list[str]:
        """Those below line `after`, all at once, so that too many are refused before any is parsed."""
        lines = list(islice(self.stream_lines(MAX_TABLE_BYTES), after, after + MAX_ROWS + 1))
        if len(lines) > MAX_ROWS:
            raise error_at(self.path, None, f"the file is over the limit of {MAX_ROWS:,} rows")
        return lines

    def stream_lines(self, limit_bytes: int) -> Iterator[str]:
        if self.path.stat().st_size > limit_bytes:
            raise error_at(self.path, None, f"the file is over the limit of {limit_bytes >> 20:,} MiB")
        for stream in io.StringIO(self.head), self._stream:
            while line := stream.readline(MAX_LINE_CHARACTERS):
                if len(line) == MAX_LINE_CHARACTERS:
                    limit = f"{MAX_LINE_CHARACTERS >> 20} MiB"
                    raise error_at(self.path, None, f"a line is over the limit of {limit}")
                yield line


@contextmanager
def open_text(path: Path) -> Iterator[TextFile]:
    try:
        with path.open(encoding="utf-8-sig") as stream:
            yield TextFile(path, stream)
    except OSError as error:
        raise error_at(path, None, f"cannot read the file: {error.strerror}") from None
    except UnicodeDecodeError:
        raise error_at(path, None, NOT_TEXT) from None


@contextmanager
def located(path: Path, line: int | None = None) -> Iterator[None]:
    """Say where an InputError raised in this block arose."""
    try:
        yield
    except InputError as error:
        raise error_at(path, line, str(error)) from None


def error_at(path: Path, line: int | None, message: str) -> InputError:
    return InputError(f"{path}, line {line}: {message}" if line else f"{path}: {message}")
