"""Whether the simulator's check lets a wrong kernel through.

Makes single changes to the source of each kernel: an index, an operand, a bound, a branch or a call. A seeded sample
of those that compile to other Ascend C is checked as the tuner would, on a small ragged shape and on a large real
one. Wherever the check passes it, the truth is found by a run of every block, with every element compared. If that run
faults, all of them count as wrong.

Target: no mutant passes on a shape where any of its outputs is wrong. The exit status is 1 if one does.
"""

import ast
import multiprocessing
import os
import random
import runpy
import signal
import sys
import tempfile
from collections import Counter, defaultdict
from functools import cache
from itertools import chain, islice, permutations, zip_longest
from math import inf
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
from threadpoolctl import threadpool_limits

import ascmm
from ascmm import Config, Problem, kernels, runtime
from ascmm.backends.sim import SimBackend, Simulation
from ascmm.checks import quantised_rows
from ascmm.checks.matmul import MatmulReference
from ascmm.checks.operands import Operands
from ascmm.experts import even_counts
from ascmm.hardware import make_target
from ascmm.runtime import frontend
from ascmm.search_spaces import registered, resolve
from ascmm.user_kernels import pickling
from ascmm.user_kernels.call import KernelCall
from ascmm.user_kernels.checking import family_of


class Subject(NamedTuple):
    file: str
    config: dict
    fields: dict  # of its problems, but for M, N and K
    large: tuple[int, int, int]
    small: tuple[int, int, int] = (150, 272, 304)
    mutants: int = 25
    functions: tuple[str, ...] = ()  # to change; by default all of the file's
    huge: bool = False  # a run of its large shape takes up to minutes


def form(dtype, out_dtype="", bias=False, layout="nk", **later):
    return {"dtype": dtype, "out_dtype": out_dtype, "bias": bias, "layout": layout, **later}


DECODE, PREFILL = (16, 6144, 4096), (1000, 4096, 512)  # Llama 3 8B: qkv, and o on one of eight ranks
DIRECT = {"family": "direct", "tile_m": 128, "tile_n": 160, "tile_k": 192, "blocks": 4}
NARROW = DIRECT | {"tile_m": 16, "tile_n": 128, "tile_k": 256, "blocks": 20}
REGIONS = {"base_m": 64, "base_n": 128, "region_m": 128, "region_n": 256, "blocks": 4}
PLAIN = {"family": "plain", "tile_m": 128, "tile_n": 256, "tile_k": 64}
PIPELINE, PANELS, SCHEDULERS = (f"ascmm/kernels/{name}.py" for name in ("pipeline", "panels", "schedulers"))
EXPERTS, HEADS = (256, 1536, 512), (200, 512, 128)  # for 24 experts, or heads; both are past the size of a whole run
GROUPED, BATCHED = form("bf16", "", True, "kn", groups=24), form("bf16", "", False, "kn", batch=24)
STACKED, SMALL_STACK = DIRECT | {"tile_m": 32, "tile_k": 96}, (70, 176, 112)
DEEP_X = "fetch", "deep_l1_a"
KEPT, LONG_K = DIRECT | {"keep_x": 1, "tile_m": 160, "tile_n": 96, "tile_k": 256, "blocks": 2}, (150, 700, 4400)
TRIMMED, SPLIT = KEPT | {"tile_m": 96, "blocks": 4}, DIRECT | {"tile_m": 64, "tile_k": 64, "split_k": 3, "blocks": 9}
PARTS = "ring_stage", "for_each_free_stage", "for_each_piece", "finish_tile", "join_last_barrier"
PARTS += "load_piece", "compute_piece"
KEPT_TILES, GROUPS = ("locate_in_batch", "locate"), ("group_scheduler",)
SHIFTED = SPLIT | {"keep_x": 1, "tile_m": 80, "tile_n": 64, "blocks": 8, "split_k": 4}
SHIFTS = "prefetch", "own_border", "first_stages", "x_slot"
X_RING = "fetch", "fetch_x", "x_slot", "count_whole_chunks", "due_x_chunk"
GROUP_WALK = ("group_rows", "locate_in_group", "count_units", "weight", "vector_offset")
FINISHING, WIDENING, MIXED = (f"ascmm/kernels/{name}.py" for name in ("finishing", "widening", "mixed"))
W8A8 = DIRECT | {"family": "w8a8", "tile_m": 64, "sum_piece": 12}
W4A8 = W8A8 | {"family": "w4a8", "weight_stages": 2, "weight_piece": 40}
DYNAMIC, INT4 = form("int8", "bf16", True, "kn_nz", token_scale=True), {"weight_dtype": "int4"}
LAYER = 500, 2048, 512  # past the size of a whole run, so that the proof must find the fault
SWIGLU, FUSED = "ascmm/kernels/swiglu.py", form("int8", layout="kn_nz", groups=5, epilogue="swiglu_quant")
GATES = (200, 1088, 256), (70, 176, 112)  # SwiGLU is proved at any size
PAIRS, ROWS = ("__call__", "run_pair", "pick_value", "activate", "swiglu"), ("quantise", "find_maxima", "round_rows")
SUBJECTS = {
    "direct": Subject(PIPELINE, DIRECT, form("fp16", "fp16", True), PREFILL, mutants=50),
    "direct-decode": Subject(PIPELINE, NARROW, form("int8", "fp16", True, "nz"), DECODE),
    "direct-split": Subject(PIPELINE, NARROW | {"split_k": 2}, form("bf16", "bf16", True, "kn"), DECODE),
    "tiles": Subject(SCHEDULERS, DIRECT, form("fp16", "fp16", True), PREFILL),
    "buffers": Subject("ascmm/kernels/buffers.py", NARROW, form("int8", "fp16", True), DECODE),
    "cube": Subject("ascmm/kernels/cube.py", NARROW, form("fp16", "fp16", True, "nz"), DECODE),
    "kn_nz": Subject(PANELS, NARROW, form("int8", "fp16", True, "kn_nz"), DECODE),
    "km": Subject(PANELS, DIRECT, form("bf16", layout="kn_nz", x_layout="km"), PREFILL),
    "km-int8": Subject(PANELS, DIRECT, form("int8", layout="kn", x_layout="km"), PREFILL),
    "km-fp32": Subject(PANELS, DIRECT, form("fp32", layout="kn", x_layout="km"), (500, 2048, 512)),
    "deep-x": Subject(PIPELINE, DIRECT | {"tile_k": 64, "x_tile_k": 192}, form("fp16"), PREFILL, functions=DEEP_X),
    "kept-x": Subject(PIPELINE, KEPT, form("fp16"), LONG_K, functions=X_RING),
    "kept-split": Subject(SCHEDULERS, KEPT | {"split_k": 2}, form("bf16"), LONG_K, functions=KEPT_TILES),
    "shifts": Subject(PIPELINE, SHIFTED, form("bf16"), (150, 1500, 1700), functions=SHIFTS),
    "shifted-parts": Subject(SCHEDULERS, SHIFTED, form("bf16"), (150, 1500, 1700), functions=("border", *KEPT_TILES)),
    "trimmed": Subject(SCHEDULERS, TRIMMED, form("bf16"), (150, 4000, 512), functions=("count_across", "locate")),
    "split-sums": Subject(FINISHING, SPLIT, form("bf16"), LAYER, functions=PARTS),
    "split-w8a8": Subject(FINISHING, W8A8 | SPLIT | {"family": "w8a8"}, DYNAMIC, LAYER, functions=PARTS),
    "grouped": Subject(SCHEDULERS, STACKED, GROUPED, EXPERTS, SMALL_STACK, functions=GROUPS),
    "group-walk": Subject(SCHEDULERS, STACKED, GROUPED, EXPERTS, SMALL_STACK, functions=GROUP_WALK),
    "batched": Subject(SCHEDULERS, STACKED, BATCHED, HEADS, SMALL_STACK),
    "w8a8": Subject(FINISHING, W8A8, DYNAMIC, LAYER),
    "w8a8-grouped": Subject(SCHEDULERS, STACKED | W8A8, DYNAMIC | {"groups": 12}, EXPERTS, SMALL_STACK, 15, GROUPS),
    "w4a8": Subject(WIDENING, W4A8, form("int8", "fp16", **INT4), LAYER),
    "w4a8-kn": Subject(MIXED, W4A8, DYNAMIC | INT4 | {"layout": "kn", "x_layout": "km"}, LAYER),
    "w4a8-experts": Subject(WIDENING, W4A8 | {"tile_n": 128}, DYNAMIC | INT4 | {"groups": 12}, EXPERTS, SMALL_STACK),
    "swiglu": Subject(SWIGLU, W8A8, FUSED, *GATES, functions=PAIRS),
    "swiglu-rows": Subject(SWIGLU, W8A8, FUSED, *GATES, functions=ROWS),
    "swiglu-w4a8": Subject(MIXED, W4A8 | {"tile_n": 128}, FUSED | INT4, *GATES, mutants=15),
    "rings": Subject("ascmm/kernels/rings.py", W4A8, DYNAMIC | INT4 | {"layout": "nk"}, LAYER, mutants=15),
    "mdl": Subject("ascmm/kernels/matmul_api.py", REGIONS | {"family": "mdl"}, form("int8", "fp16", True), PREFILL),
    "norm": Subject("ascmm/kernels/matmul_api.py", REGIONS | {"family": "norm"}, form("fp16", "fp16", True), PREFILL),
    "plain": Subject("examples/plain_matmul.py", PLAIN, form("fp16"), PREFILL, (150, 768, 192), mutants=40),
}
# Over 500,000 instructions with many experts, on cube cores and in a mixed kernel; and over 4 million copies.
THIN, TINY = STACKED | {"tile_k": 32}, PLAIN | {"tile_m": 16, "tile_n": 16, "tile_k": 16}
SUBJECTS |= {
    name: Subject(file, config, fields, large, mutants=8, huge=True)
    for name, file, config, fields, large in (
        ("many-experts", SCHEDULERS, THIN, GROUPED | {"groups": 128}, (4096, 800, 1024)),
        ("many-mixed", FINISHING, W8A8 | {"sum_piece": 4}, DYNAMIC | {"groups": 64}, (8192, 1024, 256)),
        ("many-copies", "examples/plain_matmul.py", TINY, form("fp16"), (1024, 1024, 8448)),
    )
}
# Kernels under `@ascmm.tunable`. Their configs name no family, and their sizes go to the example's `arguments`.
PIECES = {"blocks": 8, "piece_rows": 16, "piece_bytes": 1024, "stages": 2}
RING = {"tile_m": 128, "tile_n": 64, "tile_k": 128, "stages": 2}
SUBJECTS |= {
    "row-product": Subject("examples/row_product.py", PIECES, {"dtype": "int32"}, (1024, 4096), (133, 701)),
    "matmul-silu": Subject("examples/matmul_silu.py", RING, {}, (1000, 1024, 256), (150, 192, 384)),
}

ROOT, TARGET = Path(__file__).parents[1], make_target()
HOST_FUNCTIONS = {
    "plan",
    "fill_tiling",
    "rules",
    "unsupported",
    "legal",
    "reference",
    "arguments",
    "tune_and_check",
    "main",
}
ARITHMETIC = {ast.Add: "-", ast.Sub: "+", ast.Mult: "+", ast.FloorDiv: "%", ast.Mod: "//"}
COMPARISONS = {ast.Lt: "<=", ast.LtE: "<", ast.Gt: ">=", ast.GtE: ">", ast.Eq: "!=", ast.NotEq: "=="}
# Seconds of CPU time for the check, and for the truth, by `Subject.huge`. A mutant's loop may never end.
PATIENCE_S = {False: (10, 60), True: (60, 900)}


class Mutant(NamedTuple):
    description: str
    source: str


class Verdict(NamedTuple):
    status: str
    wrong_share: float  # of the outputs, if the check has passed them


@click.command(help=__doc__)
@click.option("--only", multiple=True, type=click.Choice(list(SUBJECTS)), help="A subject to run; may be repeated.")
@click.option("--mutants", type=click.IntRange(1), help="So many for each subject.")
@click.option("--sample", type=click.IntRange(1), help="So many in all, drawn from the subjects by their usual shares.")
@click.option("--seed", default=0)
def main(only, mutants, sample, seed):
    totals, wanted = Counter(), Counter({name: mutants or SUBJECTS[name].mutants for name in only or SUBJECTS})
    if sample:
        wanted = Counter(random.Random(seed).sample(list(wanted.elements()), min(sample, wanted.total())))
    for name, count in wanted.items():
        counts, start_s = Counter(), cpu_s()
        for mutant, verdicts in islice(judged(SUBJECTS[name], seed), count):
            counts[outcome := classify(verdicts)] += 1
            if outcome != "caught":
                shapes = "; ".join(f"{each.status}, {each.wrong_share:.2%} wrongly passed" for each in verdicts)
                print(f"  {outcome}: {mutant.description} ({shapes})", flush=True)
        print(f"{name}: {summary(counts)}; {cpu_s() - start_s:.0f} s of CPU", flush=True)
        totals += counts
    print(f"all: {summary(totals)}")
    print(f"passed with any output wrong: {totals['ESCAPED']} (target 0)")
    sys.exit(totals["ESCAPED"] > 0)


def cpu_s():
    return sum(os.times()[:4])


def classify(verdicts):
    statuses = {each.status for each in verdicts}
    if any(each.wrong_share for each in verdicts):
        return "ESCAPED"
    if statuses == {"ok"}:
        return "harmless"
    return "not checked to the end" if "unfinished" in statuses else "caught"


def summary(counts):
    return f"{counts.total()} mutants, " + ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())


def judged(subject, seed):
    """Mutants with their verdicts. Each gets a process of its own, in which to import it."""
    source = (ROOT / subject.file).read_text()
    for problem in problems(subject) if "family" in subject.config and not subject.huge else ():
        for case in cases(problem):
            expected(problem, *case)  # before the forks, so that they share it
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        original, verdicts = pool.apply(judge, (subject, source, set()))
        if not verdicts or classify(verdicts) != "harmless":
            raise click.ClickException(f"{subject.file} does not pass as it is: {verdicts or original}")
        seen = {original}
        for mutant in mutate(source, subject.functions, random.Random(f"{seed} {subject}")):
            emitted, verdicts = pool.apply(judge, (subject, mutant.source, seen))
            if verdicts:
                seen.add(emitted)
                yield mutant, verdicts


def judge(subject, source, seen):
    """The Ascend C of this source, and its verdicts: none if it does not compile, or that text has been seen."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # the compiler's complaints about mutants
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(1):
        (path := Path(folder, Path(subject.file).name)).write_text(source)
        if "family" not in subject.config:
            return judge_tunable(subject, path, seen)
        try:
            if subject.file.startswith("ascmm/kernels/"):
                kernels.__path__.insert(0, folder)
            else:
                ascmm.load_plugin(path)
            small = problems(subject)[0]
            launch = runtime.plan(small, TARGET, resolve(small, TARGET, subject.config))
            emitted = frontend.lower(launch, TARGET.soc).source
        except Exception as error:
            return str(error), []
        if emitted in seen:
            return emitted, []
        config, truth = Config(subject.config), wrong_share if seen else None  # the original is only asked to pass
        return emitted, [verdict(problem, config, truth, subject.huge) for problem in problems(subject)]


def judge_tunable(subject, path, seen):
    try:
        example = runpy.run_path(str(path))
        definition = example[path.stem].definition
        given = (example["arguments"](*sizes, **subject.fields) for sizes in (subject.small, subject.large))
        calls = [KernelCall(definition, definition.signature.bind(*arguments).arguments) for arguments in given]
        emitted = frontend.lower(calls[0].launch(subject.config), TARGET.soc).source
    except Exception as error:
        return str(error), []

    def verdict_on(call):
        def wrong_share(problem, config):
            y = call.arrays["y"]
            found = Simulation(problem, TARGET, config).outputs()["y"].view(y.dtype).reshape(y.shape)
            right = definition.ask("reference", call.arguments).astype(float)
            return (~np.isclose(found, right, rtol=1e-2, atol=1e-3)).mean()

        with registered(family_of(call), pickling.dumps):
            return verdict(call.problem, Config(family=definition.family, **subject.config), wrong_share)

    return emitted, [] if emitted in seen else list(map(verdict_on, calls))


def verdict(problem, config, truth, huge=False):
    check_s, truth_s = PATIENCE_S[huge]
    try:
        found = within(check_s, status, problem, config)
    except Exception as error:  # as in the tuner, such a trial cannot win
        return Verdict("unfinished" if isinstance(error, TimeoutError) else "crashed", 0)
    try:
        return Verdict(found, within(truth_s, truth, problem, config) if truth and found == "ok" else 0)
    except Exception as error:
        return Verdict(f"ok, but the whole run gives {error!r}", 1)


def within(patience_s, action, *arguments):
    def give_up(*_):
        raise TimeoutError

    signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, patience_s)
    try:
        return action(*arguments)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def status(problem, config):
    result = SimBackend().check(problem, TARGET, config)
    return "unfinished" if result.status == "ok" and not result.checked else result.status


def wrong_share(problem, config):
    """Of a grouped matmul, on the worst of some routings that the tuner's check does not use."""
    shares = []
    for case in cases(problem):
        outputs = Simulation(problem, TARGET, config, reference=MatmulReference(problem, *case)).outputs()
        right = expected(problem, *case)
        if problem.scheme.is_fused:
            wrong = [bool(quantised_rows.mismatch(outputs, row, right[row])) for row in np.arange(problem.m)[:, None]]
        else:
            wrong = Operands(problem).wrong(outputs["y"].reshape(-1, problem.n), right)
        shares.append(np.mean(wrong))
    return max(shares)


def cases(problem):
    """Routings, each with a limit for SwiGLU."""
    m, groups, limit = problem.m, problem.groups, 0.3 if problem.scheme.is_fused else inf
    uneven = (0, m - 40, *[0] * (groups - 4), 33, 7)
    return [(even_counts(m, groups), inf), (uneven, limit)] if groups > 1 else [((), inf)]


@cache
def expected(problem, *case):
    return Operands(problem, *case).expected(np.arange(problem.batch * problem.m), np.arange(problem.out_columns))


def problems(subject):
    return [Problem(*sizes, **subject.fields) for sizes in (subject.small, subject.large)]


def mutate(source, names, generator):
    """Every single change of a file's kernel code, shuffled, with the kinds of change taking turns."""
    tree, lines, by_kind = ast.parse(source), source.splitlines(keepends=True), defaultdict(list)
    if missing := set(names) - {getattr(node, "name", None) for node in ast.walk(tree)}:
        raise click.ClickException(f"the kernel no longer has {', '.join(sorted(missing))}")
    for function in ast.walk(tree):
        if isinstance(function, ast.FunctionDef) and function.name in set(names or [function.name]) - HOST_FUNCTIONS:
            for kind, node, text in changes(function):
                start = len("".join(lines[: node.lineno - 1])) + node.col_offset
                end = len("".join(lines[: node.end_lineno - 1])) + node.end_col_offset
                description = f"{function.name}, line {node.lineno}: {ast.unparse(node)} -> {text}"
                by_kind[kind].append(Mutant(description, source[:start] + text + source[end:]))
    for mutants in by_kind.values():
        generator.shuffle(mutants)
    return filter(None, chain.from_iterable(zip_longest(*by_kind.values())))


def changes(function):
    """The kind of each change, the node that it replaces, and its text."""
    alike = look_alikes(function)
    for node in chain.from_iterable(map(ast.walk, function.body)):
        match node:
            case ast.Name(name, ast.Load()) | ast.Attribute(ast.Name(), name, ast.Load()):
                prefix = ast.unparse(node).removesuffix(name)
                yield from (("operand", node, prefix + other) for other in sorted(alike[name]))
                if alike[name]:
                    yield "index", node, "0"
            case ast.Constant(bool(value)):
                yield "flag", node, str(not value)
            case ast.Constant(int(value)):
                yield "bound", node, str(value + 1)
            case ast.BinOp(left, op, right) if type(op) in ARITHMETIC:
                yield "index", node, f"(({ast.unparse(left)}) {ARITHMETIC[type(op)]} ({ast.unparse(right)}))"
            case ast.Compare(left, [op], [right]) if type(op) in COMPARISONS:
                yield "bound", node, f"{ast.unparse(left)} {COMPARISONS[type(op)]} {ast.unparse(right)}"
            case ast.Call(ast.Name("range"), [stop] | [_, stop, *_]):
                yield from (("bound", stop, f"{ast.unparse(stop)} {sign} 1") for sign in "+-")
            case ast.If(test) | ast.IfExp(test):
                yield from (("branch", test, constant) for constant in ("True", "False"))
            case ast.Expr(ast.Call()):  # a flag, a barrier or an instruction
                yield "call", node, "pass"


def look_alikes(function):
    """For each name, those that are easily taken for it: assigned together, of one type, or fields of one record."""
    groups = defaultdict(set)
    for node in ast.walk(function):
        match node:
            case ast.Tuple(names, ast.Store()):
                groups[node] = set(map(ast.unparse, names))
            case ast.arg(name, annotation) if annotation:
                groups[ast.unparse(annotation)].add(name)
            case ast.Attribute(ast.Name("tile" | "piece" | "tiling" | "args" | "ub" as record), field):
                groups[record].add(field)
    alike = defaultdict(set)
    for name, other in chain.from_iterable(permutations(group, 2) for group in groups.values()):
        alike[name].add(other)
    return alike


if __name__ == "__main__":
    main()
