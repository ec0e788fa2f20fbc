"""A process can hold one back end, and torch_npu changes torch for good. So both stay out of pytest's own."""

import inspect
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from types import SimpleNamespace

import pytest

from ascmm.backends import choose_backend, open_backend
from ascmm.hardware import make_target
from tests.standin import Host, build_toolkit


@pytest.fixture(scope="session")
def toolkit(tmp_path_factory):
    return build_toolkit(tmp_path_factory.mktemp("cann"))


@pytest.fixture
def host(toolkit, tmp_path):
    """Makes a stand-in host, for commands to run on."""
    return partial(Host, toolkit, tmp_path)


@pytest.fixture(scope="session")
def npu_process(toolkit, tmp_path_factory):
    with Host(toolkit, tmp_path_factory.mktemp("npu")).process() as process:
        yield process


@pytest.fixture(scope="session")
def camodel_process(toolkit, tmp_path_factory):
    with Host(toolkit, tmp_path_factory.mktemp("camodel"), backend="camodel").process() as process:
        yield process


@pytest.fixture(scope="module")
def hardware_process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield process


@pytest.fixture
def bench(request):
    """A test that takes this runs in a back end's process, and gets its `backend`, `target` and `board`.

    The back end is the stand-in's `npu`, unless the test is marked with `on`.
    """
    return getattr(request, "param", "npu")


def on(*places):
    """Run a test on each of sim, camodel, npu (those two over the stand-in) or hardware."""
    marked = [pytest.param(place, marks=[pytest.mark.device] * (place == "hardware")) for place in places]
    return pytest.mark.parametrize("bench", marked, indirect=True)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if place := pyfuncitem.funcargs.get("bench"):
        arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
        run = partial(_run_test, pyfuncitem.obj, **arguments)
        if place == "sim":
            run()
        else:
            pyfuncitem._request.getfixturevalue(f"{place}_process").submit(run).result()
        return True
    return None


def _run_test(test, bench, **arguments):
    opened = _open(bench)
    if opened.board:
        opened.board.configure()
    test(bench=opened, **arguments)


@cache
def _open(place):
    name, soc, cores = choose_backend(place.replace("hardware", "npu"), None)
    backend, board = open_backend(name, soc), None
    if place in ("npu", "camodel"):
        from tests.standin import device as board
    return SimpleNamespace(backend=backend, target=make_target(name, soc, cores), board=board)
