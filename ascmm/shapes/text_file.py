"""Opens an input file once, so that a pipe works too, and reads no more of it than the limits allow."""

import io
import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from ascmm.errors import InputError
from ascmm.shapes.coverage import Coverage

MAX_ROWS = 1_000_000  # before equal ones merge; a profile's repeated calls are one row
MAX_TABLE_BYTES = 256 * 2**20
MAX_LINE_CHARACTERS = 2**20
MAX_DOCUMENT_CHARACTERS = 4 * 2**20  # YAML and JSON, which are held whole
HEAD_CHARACTERS = 2**16
SAMPLE_BYTES = 4 * 2**20  # from which the encoding is told
ENCODINGS = ["utf_8", "gb18030", "utf_16"]  # GB18030 includes GBK
NOT_TEXT = "the file is not text in UTF-8, GBK or UTF-16 with a BOM; save it as UTF-8 (from a spreadsheet, CSV UTF-8)"
_FENCE = re.compile(r"^[ \t]*(```|~~~)+[ \w]*$", re.MULTILINE)  # of Markdown, pasted with the text between
COMMENT = re.compile(r"#(?![,;\t]|N/A|[A-Z/0]+[!?])")  # not a column of row numbers, or a formula's #REF!
YAML_LINE = re.compile(r"""\s*(---|%YAML|-(\s|$)|[\[{]|["']?\w+["']?\s*:)""")


class SkipRow(Exception):
    """Why a row is left out of the list. Raise it inside `TextFile.at`."""


class Skipped(NamedTuple):
    """The rows of a file that were left out for one reason."""

    first_line: int
    rows: int = 0
    time_us: float = 0  # if the file is a profile


class TextFile:
    """A file whose `head` tells its format. Then read it by `text`, `json`, `lines` or `stream_lines`, once."""

    def __init__(self, path: Path, stream: TextIO, *, is_database: bool = False) -> None:
        self.path = path
        self.is_database = is_database  # of SQLite. It then has no text
        self._stream = stream
        head = stream.read(HEAD_CHARACTERS) + stream.readline(MAX_LINE_CHARACTERS)
        self.head = _FENCE.sub("", head.removeprefix("\ufeff"))
        if "\0" in self.head:
            raise error_at(path, None, NOT_TEXT)
        numbered = enumerate(self.head.split("\n"), start=1)
        content = ((number, line) for number, line in numbered if line.strip() and not COMMENT.match(line.strip()))
        self.first_lines = dict(islice(content, 100))  # by number, without blank lines and comments
        self.skipped: dict[str, Skipped] = {}  # by reason
        self.coverage: list[Coverage] = []

    def skip(self, reason: str, line: int, rows: int = 1, time_us: float = 0) -> None:
        before = self.skipped.get(reason, Skipped(line))
        self.skipped[reason] = Skipped(before.first_line, before.rows + rows, before.time_us + time_us)

    @contextmanager
    def at(self, line: int) -> Iterator[None]:
        """Read one row in this block: an InputError gets its place, and a SkipRow is counted."""
        try:
            with located(self.path, line):
                yield
        except SkipRow as reason:
            self.skip(str(reason), line)

    def text(self, limit_characters: int = MAX_DOCUMENT_CHARACTERS) -> str:
        text = self.head + self._stream.read(limit_characters)
        if len(text) > limit_characters:
            raise error_at(self.path, None, f"the file is over the limit of {limit_characters >> 20} MiB for its kind")
        return _FENCE.sub("", text)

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
        with io.BufferedReader(io.FileIO(path), SAMPLE_BYTES) as raw:
            if (sample := raw.peek()).startswith(b"SQLite format 3\0"):
                yield TextFile(path, io.StringIO(), is_database=True)
            else:
                yield TextFile(path, io.TextIOWrapper(raw, _encoding(path, sample)))
    except OSError as error:
        raise error_at(path, None, f"cannot read the file: {error.strerror}") from None
    except UnicodeError:
        raise error_at(path, None, NOT_TEXT) from None


def _encoding(path: Path, sample: bytes) -> str:
    from charset_normalizer import from_bytes  # a server writes shapes, and must not need this for it

    if len(sample) < path.stat().st_size or not path.is_file():
        sample = sample.rpartition(b"\n")[0]  # so that it does not end inside a character
    # Tables are no prose, so no match is dropped for looking messy, and the order of ENCODINGS decides.
    matches = from_bytes(sample, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    if not matches:
        raise error_at(path, None, NOT_TEXT)
    encoding = min((match.encoding for match in matches), key=ENCODINGS.index)
    if encoding == "gb18030" and _may_join_cells(sample):
        raise error_at(path, None, NOT_TEXT)
    return encoding


def _may_join_cells(sample: bytes) -> bool:
    """Windows-1252 often passes for GBK, which pairs an accent or a no-break space with the letter or bar after it."""
    has_lost_bars = 0 < sample.decode("gb18030").count("|") < sample.count(b"|")
    return has_lost_bars or bool(re.search(rb"[\s,;:|]\xa0[a-zA-Z]", sample))


@contextmanager
def located(path: Path, line: int | None = None) -> Iterator[None]:
    """Say where an InputError raised in this block arose."""
    try:
        yield
    except InputError as error:
        raise error_at(path, line, str(error)) from None


def error_at(path: Path, line: int | None, message: str) -> InputError:
    return InputError(f"{path}, line {line}: {message}" if line else f"{path}: {message}")
