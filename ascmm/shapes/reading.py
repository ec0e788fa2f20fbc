"""Reads files into one list: tells each one's format, follows imports, reports skipped rows and merges equal shapes."""

import logging
import os
import re
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ascmm.errors import InputError
from ascmm.problems import UNREAD, AnyProblem, KernelProblem, Listing, Origin, Shape
from ascmm.shapes import ascend_profile, other_tuners, plain_csv
from ascmm.shapes.coverage import Coverage
from ascmm.shapes.entries import Defaults, Sweep, digest
from ascmm.shapes.models import config as model_config
from ascmm.shapes.models.quantisation import DESCRIPTION
from ascmm.shapes.models.server import FUSED
from ascmm.shapes.text_file import MAX_ROWS, YAML_LINE, TextFile, open_text
from ascmm.shapes.values import MAX_COUNT, MAX_SHAPES

log = logging.getLogger(__name__)

MAX_IMPORTS = 1_000
MAX_IMPORT_DEPTH = 10

# Each gives None for a file of another format. YAML is tried last, since a title such as `Model: Llama` looks like it.
READERS = (
    model_config.read,
    other_tuners.read_mstuner,
    other_tuners.read_aiter_experts,
    plain_csv.read,
    ascend_profile.read,
    other_tuners.read_tunableop,
)

_KERNEL_DETAILS = "Give kernel_details.csv, from the same folder"
# Files that are easily taken for one that we read: a pattern that shows each, what it is, and what to do.
_NOT_READ = [
    (r"host.?self.?duration|call.?stack", "the profiler's operator_details.csv, with no dtypes", _KERNEL_DETAILS),
    (r"op.?type.*total.?time|api.?name.*count", "the profiler's statistics, with no shapes", _KERNEL_DETAILS),
    (r'"traceEvents"|"ph"\s*:\s*"[XMC]"', "a profiler's timeline, such as trace_view.json", _KERNEL_DETAILS),
    (r"hipblaslt-bench|\[hipblaslt\]|function: matmul,", "a log of hipBLASLt's calls", plain_csv.COLUMN_MAJOR),
    (r"rocblas.(bench|function)", "a log of rocBLAS's calls", plain_csv.COLUMN_MAJOR),
    (r"\[cublas(lt)?\]|cublas \(v", "a log of cuBLAS's calls", plain_csv.COLUMN_MAJOR),
]

PathLike = str | os.PathLike[str]


def read_shapes(paths: PathLike | Iterable[PathLike], **options: Any) -> list[Shape]:
    """The shapes in these files, in order of first appearance. Equal problems merge, and their counts add.

    The keywords, which may be any field of `Problem` but n and k, apply to entries that name none. `m` may hold
    the names `decode` and `prefill`; a model with no M gets both. `tp`, `ep`, `engine` and `speculative` say how a
    model is served. Skipped rows are logged as warnings, and bad input raises InputError.
    """
    workload = Workload(**options)
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        workload.read(path)
    return workload.finish()


class Workload:
    """Collects the shapes of several files, and their coverage. The options are the keywords of `read_shapes`."""

    def __init__(self, **options: Any) -> None:
        self.defaults = Defaults.of_options(options)
        self.coverage: list[Coverage] = []
        self._shapes: dict[AnyProblem, Shape] = {}
        self._files: dict[TextFile, dict[tuple[AnyProblem, str, Origin], Listing]] = {}  # and each one's own entries
        self._waiting: deque[tuple[TextFile, Sweep]] = deque()
        self._rows = self._imports = 0

    def read(self, path: PathLike) -> None:
        self._imports = 0
        self._read_file(Path(path), self.defaults)
        self._build()

    def finish(self) -> list[Shape]:
        """The list, once every file is read."""
        self.defaults.warn_of_unused()
        if sum(map(bool, self._files.values())) > 1:  # a profile's times would not match the merged counts
            return [replace(shape, origin=Origin()) for shape in self._shapes.values()]
        return [replace(shape, origin=shape.origin._replace(workload="", tokens=0)) for shape in self._shapes.values()]

    def listings(self) -> list[Listing]:
        """Each model's own names and counts, unmerged, and then the rows that were skipped."""
        listings, unread = {}, {}
        for file, entries in self._files.items():
            source = os.path.abspath(file.path)  # noqa: PTH100, since links must stay
            layers = f"#{digest({each.shape.layer for each in entries.values()})}"
            for (problem, name, origin), (shape, skipped, _) in entries.items():
                whose = origin._replace(source=source, workload=origin.workload or layers)
                listings[problem, name, whose] = Listing(replace(shape, origin=whose), skipped)
            for reason, (line, rows, time_us) in file.skipped.items():
                whose = Origin(source, profiled_sum_us=time_us or None)
                unread[source, line] = Listing(Shape(KernelProblem(UNREAD, {"line": line}), "", rows, whose), reason)
        return [*listings.values(), *unread.values()]

    def _read_file(self, path: Path, defaults: Defaults, importers: tuple[Path, ...] = ()) -> None:
        if os.path.isdir(path):  # noqa: PTH112, since Path.is_dir raises on a name that is too long
            config = path / "config.json"
            for each in ([] if os.path.lexists(config) else ascend_profile.find_profiles(path)) or [config]:
                self._read_file(each, defaults, importers)
            return
        if len(importers) > MAX_IMPORT_DEPTH or self._imports > MAX_IMPORTS:
            raise InputError(f"imports are over the limit of {MAX_IMPORTS:,} files or {MAX_IMPORT_DEPTH} levels")
        self._imports += 1

        with open_text(path.with_name("config.json") if path.name.startswith(DESCRIPTION) else path) as file:
            if any(map(file.path.samefile, importers)):
                raise file.error("the file imports itself, in a cycle")
            self._files[file], rows_before = {}, self._rows
            read_import = partial(self._read_file, importers=(*importers, file.path))
            try:
                for found in _read_by_content(file, defaults, read_import):
                    self._queue(file, found)
                for reason, (line, rows, _) in file.skipped.items():
                    which = f"{rows:,} rows (the first on" if rows > 1 else "1 row (on"
                    log.warning("%s: skipped %s line %d): %s", file.path, which, line, reason)
                if self._rows == rows_before:
                    why = f"; every matmul was skipped ({'; '.join(file.skipped)})" if file.skipped else ""
                    raise file.error(f"the file holds no usable shape{why}")
            except InputError:
                if self._rows == rows_before:
                    _refuse_if_known(file)
                raise
        self.coverage += file.coverage

    def _queue(self, file: TextFile, found: Shape | Sweep) -> None:
        """Count an entry's rows now, and build them later. So a list past the limit is refused quickly."""
        sweep = Sweep([0], lambda _: found) if isinstance(found, Shape) else found
        self._rows += len(sweep.sizes)
        if self._rows > MAX_ROWS:
            raise file.error(f"the list is over the limit of {MAX_ROWS:,} rows once expanded")
        self._waiting.append((file, sweep))
        if len(self._waiting) == len(sweep.sizes) == 1:  # a single shape, with nothing ahead of it, need not wait
            self._build()

    def _build(self) -> None:
        while self._waiting:
            file, sweep = self._waiting.popleft()
            entries = self._files[file]
            for shape in sweep:
                earlier = entries.get(key := (shape.problem, shape.name, shape.origin))
                entries[key] = Listing(_merged(earlier.shape if earlier else None, shape), sweep.why_unreached)
                if sweep.why_unreached == FUSED:
                    continue
                self._shapes[shape.problem] = shape = _merged(self._shapes.get(shape.problem), shape)
                if shape.count > MAX_COUNT:
                    raise file.error(f"the count of {shape.problem} is over the limit of {MAX_COUNT:,}")
                if len(self._shapes) > MAX_SHAPES:
                    raise file.error(f"the list is over the limit of {MAX_SHAPES:,} different shapes")


def _merged(first: Shape | None, second: Shape) -> Shape:
    """Two listings of one problem. It is timed with the most live rows that either has."""
    if first is None:
        return second
    live_share = max(first.live_share, second.live_share)
    return replace(first, name=first.name or second.name, count=first.count + second.count, live_share=live_share)


def _refuse_if_known(file: TextFile) -> None:
    """Give a better error than the reader's, for a file in `_NOT_READ`."""
    top = "\n".join(line[:500] for line in list(file.first_lines.values())[:10])
    for sign, what, advice in _NOT_READ:
        if re.search(sign, top, re.IGNORECASE):
            raise file.error(f"this is {what}. {advice}") from None


def _read_by_content(file: TextFile, defaults: Defaults, read_file: Callable[..., None]) -> Iterable[Shape | Sweep]:
    if not file.first_lines:
        return ascend_profile.read_database(file) if file.is_database else []
    for read in READERS:
        if (shapes := read(file, defaults)) is not None:
            return shapes
    first, second = [*file.first_lines.values(), ""][:2]
    if YAML_LINE.match(first):
        from ascmm.shapes import yaml_file  # PyYAML stays off the serving path

        return yaml_file.read(file, defaults, read_file)
    if YAML_LINE.match(second):
        message = "not valid YAML: start a title with #, and end a key with a colon"
    else:
        message = "cannot tell the format. A table needs a header row with the columns m, n and k; "
        message += "for the other formats see `ascmm shapes --help`"
    raise file.error(message, min(file.first_lines))
