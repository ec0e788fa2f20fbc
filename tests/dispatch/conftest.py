import itertools

import pytest

import ascmm
from tests.dispatch.samples import write
from tests.standin import Host, build_toolkit


@pytest.fixture(autouse=True)
def fresh_dispatcher(monkeypatch):
    monkeypatch.delenv("ASCMM_DB", raising=False)
    ascmm.use(None)
    ascmm.reset_stats()


@pytest.fixture(scope="session")
def table_of(tmp_path_factory):
    folder, numbers = tmp_path_factory.mktemp("tables"), itertools.count()
    return lambda *winners, **options: ascmm.load(write(folder / f"{next(numbers)}.db", winners), **options)


@pytest.fixture(scope="session")
def empty_table(table_of):
    """Every CPU call runs a default config on the simulator."""
    return table_of()


@pytest.fixture(scope="session")
def npu_host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("host")
    return Host(build_toolkit(folder / "toolkit"), folder)


@pytest.fixture(scope="session")
def npu_process(npu_host):
    with npu_host.process() as executor:
        yield executor
