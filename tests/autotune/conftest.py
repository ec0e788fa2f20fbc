import pytest

from ascmm.db.store import Store
from tests.autotune.fake import Fake, install


@pytest.fixture
def db(tmp_path):
    return tmp_path / "tuned.db"


@pytest.fixture
def fake(monkeypatch, tmp_path):
    """The device of every back end, run in this process."""
    return install(Fake(journal=tmp_path / "journal"), monkeypatch.setattr, processes=False)


@pytest.fixture
def fake_in_workers(monkeypatch, tmp_path):
    return install(Fake(journal=tmp_path / "journal"), monkeypatch.setattr, processes=True)


@pytest.fixture
def stored(db):
    def trials(path=db):
        with Store(path, read_only=True) as store:
            return list(store.all_trials())

    return trials


@pytest.fixture
def space_file(tmp_path):
    def write(text):
        (tmp_path / "space.yaml").write_text(text)
        return tmp_path / "space.yaml"

    return write
