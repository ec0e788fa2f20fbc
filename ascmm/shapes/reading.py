"""Reads files into one list: follows imports, reports skipped rows and merges equal shapes."""

import logging
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

from ascmm.errors import InputError
from ascmm.records import Problem, Shape
from ascmm.shapes.dtypes import parse_dtype
from ascmm.shapes.entries import Defaults, Skip, error_at
from ascmm.shapes.formats import read_by_content
from ascmm.shapes.limits import MAX_COUNT, MAX_IMPORT_DEPTH, MAX_IMPORTS, MAX_ROWS, MAX_SHAPES
from ascmm.shapes.text_file import open_text
from ascmm.shapes.values import Sizes, as_sizes, parse_layout

log = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def read_shapes(
    paths: PathLike | Iterable[PathLike],
    *,
    dtype: str = "fp16",
    layout: str = "nk",
    m: Sizes | None = None,
    tp: Sizes = (1,),
) -> list[Shape]:
    """The shapes in these files, in order of first appearance. Equal problems merge, and their counts add.

    The keywords apply to entries that name none. `m` may hold the names `decode` and `prefill`; a model
    with no M gets both. Skipped rows are logged as warnings, and bad input raises InputError.
    """
    defaults = Defaults(parse_dtype(dtype), parse_layout(layout), as_sizes(m, "m"), as_sizes(tp, "tp") or (1,))
    merged: dict[Problem, Shape] = {}
    rows = count(1)
    for path in map(Path, [paths] if isinstance(paths, str | os.PathLike) else paths):
        for shape in _read_file(path, defaults, importers=(), imports=count()):
            if first := merged.get(shape.problem):
                shape = Shape(shape.problem, first.name or shape.name, first.count + shape.count)
            merged[shape.problem] = shape
            if shape.count > MAX_COUNT:
                raise error_at(path, None, f"the count of {shape.problem} is over the limit of {MAX_COUNT:,}")
            if len(merged) > MAX_SHAPES:
                raise error_at(path, None, f"the list is over the limit of {MAX_SHAPES:,} different shapes")
            if next(rows) > MAX_ROWS:
                raise error_at(path, None, f"the list is over the limit of {MAX_ROWS:,} rows once expanded")
    return list(merged.values())


def _read_file(path: Path, defaults: Defaults, importers: tuple[Path, ...], imports: Iterator[int]) -> Iterator[Shape]:
    """One file's shapes, with its skipped rows reported by reason."""
    if os.path.isdir(path):  # noqa: PTH112, since Path.is_dir raises on a name that is too long
        path /= "config.json"
    if len(importers) > MAX_IMPORT_DEPTH or next(imports) > MAX_IMPORTS:
        raise InputError(f"imports are over the limit of {MAX_IMPORTS:,} files or {MAX_IMPORT_DEPTH} levels")

    skips: dict[str, Skip] = {}
    usable = False
    with open_text(path) as file:
        if any(map(path.samefile, importers)):
            raise error_at(path, None, "the file imports itself, in a cycle")
        read_import = partial(_read_file, importers=(*importers, path), imports=imports)
        for entry in read_by_content(file, defaults, read_import):
            if isinstance(entry, Shape):
                usable = True
                yield entry
            elif first := skips.get(entry.reason):
                skips[entry.reason] = replace(first, rows=first.rows + entry.rows)
            else:
                skips[entry.reason] = entry

    for skip in skips.values():
        rows = f"{skip.rows:,} rows (the first on" if skip.rows > 1 else "1 row (on"
        log.warning("%s: skipped %s line %d): %s", path, rows, skip.line, skip.reason)
    if not usable:
        why = f"; every matmul was skipped ({'; '.join(skips)})" if skips else ""
        raise error_at(path, None, f"the file holds no usable shape{why}")
