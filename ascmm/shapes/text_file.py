"""Opens an input file once, so that a pipe works too, and reads no more of it than the limits allow."""

import io
import json
import math
import re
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
SAMPLE_BYTES = 4 * 2**20  # from which the encoding is told
# The first of these encodings that can decode the file is taken; GB18030 includes GBK. The other settings turn off
# charset_normalizer's statistics of prose, by which `16×512×256` looks more like Chinese than like UTF-8.
_DECODING: dict[str, Any] = {"cp_isolation": ["utf_16", "utf_8", "gb18030", "cp1252"], "preemptive_behaviour": False}
_DECODING |= {"steps": 1, "chunk_size": 1, "threshold": math.inf}
NOT_TEXT = "the file is not text in UTF-8, GBK or UTF-16 with a BOM; save it as UTF-8 (from a spreadsheet, CSV UTF-8)"
_FENCE = re.compile(r"^[ \t]*(```|~~~)+[ \w]*$", re.MULTILINE)  # of Markdown, which gets pasted along with a list
COMMENT = re.compile(r"#(?![,;\t]|N/A|[A-Z/0]+[!?])")  # but not a column headed `#`, or a spreadsheet's #REF!
YAML_LINE = re.compile(r"""\s*(---|%YAML|-(\s|$)|[\[{]|["']?\w+["']?\s*:)""")


class SkipRow(Exception):
    """Why a row is left out of the list. Raise it inside `TextFile.at`."""


class TextFile:
    """A file whose `head` tells its format. Then read it by `text`, `json`, `lines` or `stream_lines`, once."""

    def __init__(self, path: Path, stream: TextIO, *, is_database: bool = False) -> None:
        self.path = path
        self.is_database = is_database  # of SQLite. It then has no text
        self._stream = stream
        head = stream.read(HEAD_CHARACTERS) + stream.readline(MAX_LINE_CHARACTERS)
        self.head = _FENCE.sub("", head.removeprefix("\ufeff"))
        if "\0" in self.head:
            raise self.error(NOT_TEXT)
        numbered = enumerate(self.head.split("\n"), start=1)
        content = ((number, line) for number, line in numbered if line.strip() and not COMMENT.match(line.strip()))
        self.first_lines = dict(islice(content, 100))  # by number, without blank lines and comments
        self.skipped: dict[str, tuple[int, int, float]] = {}  # by reason: the first line, the rows, their time
        self.coverage: list[Coverage] = []

    def error(self, message: str, line: int = 0) -> InputError:
        return InputError(f"{self.path}, line {line}: {message}" if line else f"{self.path}: {message}")

    def skip(self, reason: str, line: int, rows: int = 1, time_us: float = 0) -> None:
        first_line, rows_before, before_us = self.skipped.get(reason, (line, 0, 0))
        self.skipped[reason] = first_line, rows_before + rows, before_us + time_us

    @contextmanager
    def at(self, line: int = 0) -> Iterator[None]:
        """An InputError from this block is told where it arose, and a SkipRow is counted."""
        try:
            yield
        except InputError as error:
            raise self.error(str(error), line) from None
        except SkipRow as reason:
            self.skip(str(reason), line)

    def text(self, limit_characters: int = MAX_DOCUMENT_CHARACTERS) -> str:
        text = self.head + self._stream.read(limit_characters)
        if len(text) > limit_characters:
            raise self.error(f"the file is over the limit of {limit_characters >> 20} MiB for its kind")
        return _FENCE.sub("", text)

    def json(self, limit_characters: int = MAX_DOCUMENT_CHARACTERS) -> dict[str, Any]:
        text = self.text(limit_characters)
        try:
            document = json.loads(text)
        except json.JSONDecodeError as error:
            raise self.error(f"not valid JSON: {error.msg}", error.lineno) from None
        except (RecursionError, ValueError):
            raise self.error("the JSON is nested too deeply, or a number is too long") from None
        if not isinstance(document, dict):
            raise self.error("expected a JSON object")
        return document

    def lines(self, *, after: int = 0) -> list[str]:
        """The lines below line `after`. They are read at once, so that too many are refused before any is parsed."""
        lines = list(islice(self.stream_lines(MAX_TABLE_BYTES), after, after + MAX_ROWS + 1))
        if len(lines) > MAX_ROWS:
            raise self.error(f"the file is over the limit of {MAX_ROWS:,} rows")
        return lines

    def stream_lines(self, limit_bytes: int) -> Iterator[str]:
        if self.path.stat().st_size > limit_bytes:
            raise self.error(f"the file is over the limit of {limit_bytes >> 20:,} MiB")
        for stream in io.StringIO(self.head), self._stream:
            while line := stream.readline(MAX_LINE_CHARACTERS):
                if len(line) == MAX_LINE_CHARACTERS:
                    raise self.error(f"a line is over the limit of {MAX_LINE_CHARACTERS >> 20} MiB")
                yield line


@contextmanager
def open_text(path: Path) -> Iterator[TextFile]:
    from charset_normalizer import from_bytes  # a server writes shapes, and must not need this for it

    try:
        with io.BufferedReader(io.FileIO(path), SAMPLE_BYTES) as raw:
            sample = raw.peek()
            if len(sample) != path.stat().st_size:  # it may end inside a character
                sample = sample.rpartition(b"\n")[0]
            if raw.peek().startswith(b"SQLite format 3\0"):
                yield TextFile(path, io.StringIO(), is_database=True)
            elif match := from_bytes(sample, **_DECODING).best():
                yield TextFile(path, io.TextIOWrapper(raw, match.encoding))
            else:
                raise UnicodeError
    except OSError as error:
        raise InputError(f"{path}: cannot read the file: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{path}: {NOT_TEXT}") from None
