import errno
import multiprocessing
import resource
import signal
import time
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import ascmm
from ascmm.dispatch import misses
from ascmm.problems import Problem
from tests.dispatch.samples import aged, winner


@pytest.fixture
def path(tmp_path):
    return tmp_path / "shapes.csv"


def counts(path):
    return {shape.problem: shape.count for shape in ascmm.read_shapes(path)}


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_model_is_recorded_once_per_call(path, empty_table, device, patched):
    model = nn.Sequential(nn.Linear(20, 24), nn.Linear(24, 20, bias=False)).to(device, torch.bfloat16)
    if patched:
        ascmm.patch(model, empty_table)
    with ascmm.record(path):
        model(model(torch.ones(2, 3, 20, device=device, dtype=torch.bfloat16))).sum().backward()
    assert counts(path) == {Problem(6, 24, 20, "bf16", bias=True): 2, Problem(6, 20, 24, "bf16"): 2}


def test_layouts_autocast_and_int8_are_told_apart(path, empty_table):
    ascmm.use(empty_table)
    x, weight = torch.ones(2, 32), torch.ones(16, 32)
    with ascmm.record(path):
        ascmm.linear(x, ascmm.pack(weight))
        F.linear(input=x, weight=weight.t().contiguous().t())
        torch.addmm(torch.ones(8), x, nn.Parameter(torch.ones(32, 8)))
        ascmm.quant_linear(x.char(), weight.char(), torch.ones(16))
        F.linear(x[:0], weight), F.linear(x, weight[0])
        with torch.autocast("cpu", torch.bfloat16):
            ascmm.linear(x, weight)
    assert list(counts(path)) == [
        Problem(2, 16, 32, "fp32", layout="nz"),
        Problem(2, 16, 32, "fp32", layout="kn"),
        Problem(2, 8, 32, "fp32", bias=True, layout="kn"),
        Problem(2, 16, 32, "int8", "fp16"),
        Problem(2, 16, 32, "bf16"),
    ]


def test_the_projections_of_torchs_own_attention_are_recorded(path):
    with torch.device("meta"), ascmm.record(path):
        nn.TransformerDecoderLayer(32, 4, 48, batch_first=True)(torch.ones(2, 3, 32), torch.ones(2, 5, 32))
    sizes = {(problem.m, problem.n, problem.k): count for problem, count in counts(path).items()}
    assert sizes == {(6, 96, 32): 1, (6, 32, 32): 3, (10, 64, 32): 1, (6, 48, 32): 1, (6, 32, 48): 1}


def test_a_compiled_model_is_recorded(path):
    model = torch.compile(nn.Linear(2, 3, bias=False), fullgraph=True, backend="eager")
    with ascmm.record(path):
        model(model(torch.ones(1, 2))[:, :2])
    assert counts(path) == {Problem(1, 3, 2, "fp32"): 2}


def test_the_shapes_before_an_error_are_kept_but_replace_no_list(path):
    for n in (3, 4):
        with pytest.raises(KeyError), ascmm.record(path):
            F.linear(torch.ones(1, 2), torch.ones(n, 2))
            raise KeyError
        assert counts(path) == {Problem(1, 3, 2, "fp32"): 1}


def test_a_full_disk_leaves_the_old_list(path):
    path.write_text("m,n,k\n1,2,3\n")
    full = mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with full, pytest.raises(ascmm.AscmmError, match="No space"), ascmm.record(path):
        F.linear(torch.ones(1, 2), torch.ones(3, 2))
    assert counts(path) == {Problem(1, 2, 3): 1}


def test_an_unwritable_path_is_refused_before_the_model_runs(tmp_path):
    with pytest.raises(ascmm.InputError, match="nowhere"), ascmm.record(tmp_path / "nowhere/shapes.csv"):
        pytest.fail("the block ran")


def call(table, *sizes):
    for m in sizes:
        ascmm.linear(torch.ones(m, 16, device="meta").half(), torch.ones(16, 16, device="meta").half(), table=table)


def test_misses_are_the_shapes_without_a_current_winner(path, table_of):
    table = table_of(winner((1, 16, 16)), aged(winner((2, 16, 16)), kernel="old"))
    with ascmm.log_misses(path):
        call(table, 1, 2, 3, 3)
    call(table, 4)
    assert counts(path) == {Problem(2, 16, 16): 1, Problem(3, 16, 16): 2}


def test_a_miss_is_in_the_file_when_the_server_is_killed(path):
    def serve():
        ascmm.log_misses(path)
        call(None, 3)
        signal.pause()

    (server := multiprocessing.get_context("fork").Process(target=serve)).start()
    deadline = time.monotonic() + 8
    while not (path.exists() and path.stat().st_size) and time.monotonic() < deadline:
        time.sleep(0.01)
    server.kill()
    assert counts(path) == {Problem(3, 16, 16): 1}


def test_the_log_has_one_m_for_each_range(path, empty_table):
    with ascmm.log_misses(path):
        call(empty_table, *range(300, 512))
    listed = {problem.m: count for problem, count in counts(path).items()}
    assert listed == {300: 21, **dict.fromkeys(range(321, 481, 32), 32), 481: 31}


def test_a_run_that_only_lists_its_shapes_is_not_warned_that_it_has_no_table(path, monkeypatch, caplog):
    monkeypatch.setenv("ASCMM_MISSES", str(path))
    with ascmm.log_misses(path):
        call(None, 5)
    assert counts(path) == {Problem(5, 16, 16): 1} and not caplog.text


def test_a_full_disk_leaves_no_half_row_in_the_log(path):
    def log_until_full():
        with ascmm.log_misses(path) as log:
            log.note(Problem(1, 16, 16))
            log.flush()
            resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 8,) * 2)
            log.note(Problem(2, 16, 4096))

    (child := multiprocessing.get_context("fork").Process(target=log_until_full)).start()
    child.join()
    assert path.read_text().endswith("\n") and [each.problem.m for each in ascmm.read_shapes(path)] == [1]


def test_many_ranks_share_one_log(path, empty_table):
    fork = multiprocessing.get_context("fork")
    with ascmm.log_misses(path):
        call(empty_table, 1)  # the parent's alone, although every rank inherits it
        ranks = [fork.Process(target=call, args=(empty_table, 2, 2, 10 + rank)) for rank in range(8)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
    expected = {1: 1, 2: 16} | dict.fromkeys(range(10, 18), 1)
    assert {problem.m: count for problem, count in counts(path).items()} == expected


def test_a_process_that_is_forked_during_a_write_can_log_too(path, monkeypatch):
    def fork_meanwhile(*arguments, **options):
        monkeypatch.undo()
        child.start()
        return misses.text_to_append(*arguments, **options)

    child = multiprocessing.get_context("fork").Process(target=call, args=(None, 2))
    monkeypatch.setattr(misses, "text_to_append", fork_meanwhile)
    monkeypatch.setattr(misses, "FLUSH_EVERY_S", 5)  # so that this thread makes the first write
    with ascmm.log_misses(path) as log:
        log.note(Problem(1, 16, 16))
        log.flush()
    child.join(10)
    child.kill()
    assert counts(path) == {Problem(1, 16, 16): 1, Problem(2, 16, 16): 1}
