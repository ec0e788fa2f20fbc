"""`ascmm shapes`, and the options that say how shape files are read."""

from pathlib import Path
from typing import Any

import click

from ascmm.commands import options
from ascmm.shapes import write_shapes
from ascmm.shapes.reading import Workload
from ascmm.shapes.values import ENGINES

# The keywords of `read_shapes`, which parses them.
reading_options = options.together(
    click.option(
        "--m",
        metavar="LIST",
        multiple=True,
        help="M for models, and for entries that name none: sizes such as 1,16, or the sets decode and prefill."
        "  [default for a model: those that its server can reach]",
    ),
    click.option(
        "--engine",
        type=click.Choice(ENGINES, case_sensitive=False),
        default="vllm",
        help="What serves the models. It decides what is fused, padded and split.",
    ),
    click.option(
        "--tp", metavar="LIST", multiple=True, default=["1"], help="Tensor-parallel sizes for models, such as 1,8."
    ),
    click.option("--ep", metavar="N", help="Each rank holds 1/N of the experts, whole.  [default: all, split by --tp]"),
    click.option("--speculative", metavar="N", help="Draft tokens a step, under speculative decoding.  [default: 0]"),
    click.option("--dtype", metavar="DTYPE", help="The type of x, for entries that name none.  [default: fp16]"),
    *(option for name, option in options.FIELD_OPTIONS.items() if name != "dtype"),
)


@click.command()
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path))
@reading_options
def shapes(files: tuple[Path, ...], **defaults: Any) -> None:
    """List the matmul shapes in FILES, as CSV.

    A file may be a shapes.yaml, a Hugging Face config.json or its folder, an Ascend profile
    (its folder, its database, kernel_details.csv or op_summary_*.csv), a TunableOp, AITER or msTuner
    file, or any CSV with m, n and k columns. The options apply to entries that do not say. For a model or a profile,
    stderr says what share of its work can be tuned.
    """
    workload = Workload(**defaults)
    for path in files:
        workload.read(path)
    stdout = click.open_file("-", "w", encoding="utf-8")  # so that it reads back in any locale
    write_shapes(workload.finish(), stdout)
    stdout.flush()
    for coverage in workload.coverage:
        click.echo(coverage, err=True)
