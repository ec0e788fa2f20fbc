"""Each variant is tuned from a shapes file, and then served as an exact winner."""

import json
from unittest import mock

import pytest
from click.testing import CliRunner

import ascmm
from ascmm.cli import group
from ascmm.dispatch import warming
from ascmm.shapes import write_shapes
from tests.dispatch.calls import VARIANTS, Call, forget_checks
from tests.dispatch.in_process import tuning_in_process


def tune(folder, **options):
    with (folder / "shapes.csv").open("w") as file:
        write_shapes([ascmm.Shape(problem, name) for name, problem in VARIANTS.items()], file)
    ascmm.tune(folder / "shapes.csv", folder / "tuned.db", trials=1, **options)
    return folder / "tuned.db"


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    return tune(tmp_path_factory.mktemp("tuned"), backend="sim", jobs=1)


def assert_served(call, table, source):
    ascmm.reset_stats()
    call.assert_right(call(table))
    stats = ascmm.stats()
    assert (stats.fallbacks, stats.last.source, stats.last.problem) == ({}, source, call.problem)


@pytest.mark.parametrize("variant", VARIANTS)
def test_on_the_simulator(simulated, variant):
    assert_served(Call.of(variant), simulated, "exact")
    assert_served(Call.of(variant, (17, 40, 70)), simulated, "nearest")


def test_the_commands_take_them(simulated, monkeypatch):
    def command(line):
        result = CliRunner().invoke(group, line.split(), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    monkeypatch.chdir(simulated.parent)
    checked = json.loads(command("check --jobs 1 --json"))["results"]
    assert [each["status"] for each in checked] == ["ok"] * len(VARIANTS)
    command("export winners.csv")
    assert {shape.problem for shape in ascmm.read_shapes("winners.csv")} == set(VARIANTS.values())
    command("report --html report.html")
    for problem in VARIANTS.values():
        options = [
            f"--{name.replace('_', '-')}" + f"={value}" * (value is not True)
            for name, value in list(problem.to_dict().items())[3:]
            if value
        ]
        found = json.loads(command(f"lookup 9 40 70 --json {' '.join(options)}"))
        assert found["source"] == "exact" and found.items() >= problem.to_dict().items()


def one_change_at_a_time(problem, forms=warming._forms):
    """Of the arguments that a call may have. test_npu.py has combinations of them."""
    return [form for form in forms(problem) if len(form) < 2]


def tune_and_serve_on_the_npu(folder):
    import torch_npu  # noqa: F401

    from tests.standin import device

    device.configure()
    forget_checks()
    with tuning_in_process():
        table = ascmm.load(tune(folder, backend="npu", devices=[0]))
    with mock.patch.object(warming, "_forms", one_change_at_a_time):
        assert ascmm.warm_up(table) == len(VARIANTS)
    assert all(each.vendor_us for each in table.winners)  # the fallback competed, and was right
    for variant in VARIANTS:
        assert_served(Call.of(variant, device="npu", vendors_nz=True), table, "exact")


def test_on_the_stand_in_npu(npu_process, tmp_path):
    npu_process.submit(tune_and_serve_on_the_npu, tmp_path).result()
