"""`ascmm shapes`, and the options that say how shape files are read."""

from pathlib import Path

import click

from ascmm.commands import options
from ascmm.dtypes import parse_dtype
from ascmm.shapes import read_shapes, write_shapes
from ascmm.shapes.values import as_sizes


def _sizes(_context: click.Context, option: click.Parameter, lists: tuple[str, ...]) -> tuple[int, ...]:
    return as_sizes(lists, str(option.name))


m = click.option(
    "--m",
    metavar="LIST",
    multiple=True,
    callback=_sizes,
    help="M for models, and for entries that name none: sizes such as 1,16, or the sets decode and prefill."
    "  [default for a model: decode,prefill]",
)
tp = click.option(
    "--tp",
    metavar="LIST",
    multiple=True,
    default=["1"],
    callback=_sizes,
    help="Tensor-parallel sizes for models, such as 1,8.",
)
dtype = click.option(
    "--dtype",
    metavar="DTYPE",
    default="fp16",
    callback=lambda _context, _option, text: parse_dtype(text),
    help="The input type of entries that name none.",
)


@click.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path))
@m
@tp
@dtype
@options.layout
def shapes(files: tuple[Path, ...], m: tuple[int, ...], tp: tuple[int, ...], dtype: str, layout: str) -> None:
    """List the matmul shapes in FILES, as CSV.

    A file may be a shapes.yaml, a Hugging Face config.json or its folder, an Ascend profile
    (kernel_details.csv, op_summary_*.csv), a TunableOp, AITER or msTuner file, or any CSV with
    m, n and k columns.
    """
    listed = read_shapes(files, dtype=dtype, layout=layout, m=m, tp=tp)
    stdout = click.open_file("-", "w", encoding="utf-8")  # so that it reads back in any locale
    write_shapes(listed, stdout)
    stdout.flush()
