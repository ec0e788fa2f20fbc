"""Reads files into one list: tells each one's format, follows imports, reports skipped rows and merges equal shapes."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count
from pathlib import Path

from ascmm.dtypes import parse_dtype
from ascmm.errors import InputError
from ascmm.records import Problem, Shape
from ascmm.shapes import ascend_profile, model_config, other_tuners, plain_csv
from ascmm.shapes.text_file import MAX_ROWS, YAML_LINE, TextFile, error_at, open_text
from ascmm.shapes.values import MAX_COUNT, MAX_SHAPES, Defaults, Sizes, as_sizes, parse_layout

log = logging.getLogger(__name__)

MAX_IMPORTS = 1_000
MAX_IMPORT_DEPTH = 10

# Each gives None for a file of another format. YAML is tried last, since a title such as `Model: Llama` looks like it.
READERS = (
    model_config.read,
    other_tuners.read_mstuner,
    plain_csv.read,
    ascend_profile.read,
    other_tuners.read_tunableop,
)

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

    usable = False
    with open_text(path) as file:
        if any(map(path.samefile, importers)):
            raise error_at(path, None, "the file imports itself, in a cycle")
        read_import = partial(_read_file, importers=(*importers, path), imports=imports)
        for shape in _read_by_content(file, defaults, read_import) if file.first_lines else ():
            usable = True
            yield shape

    for reason, rows in file.skipped_rows.items():
        which = f"{rows:,} rows (the first on" if rows > 1 else "1 row (on"
        log.warning("%s: skipped %s line %d): %s", path, which, file.first_skipped_line[reason], reason)
    if not usable:
        why = f"; every matmul was skipped ({'; '.join(file.skipped_rows)})" if file.skipped_rows else ""
        raise error_at(path, None, f"the file holds no usable shape{why}")


def _read_by_content(file: TextFile, defaults: Defaults, read_file: Callable[..., Iterator[Shape]]) -> Iterable[Shape]:
    for read in READERS:
        if (shapes := read(file, defaults)) is not None:
            return shapes
    first, second = [*file.first_lines.values(), ""][:2]
    if YAML_LINE.match(first):
        from ascmm.shapes import shapes_yaml  # PyYAML stays off the serving path

        return shapes_yaml.read(file, defaults, read_file)
    if YAML_LINE.match(second):
        message = "not valid YAML: start a title with #, and end a key with a colon"
    else:
        message = "cannot tell the format. A table needs a header row with the columns m, n and k; "
        message += "for the other formats see `ascmm shapes --help`"
    raise error_at(file.path, min(file.first_lines), message)
