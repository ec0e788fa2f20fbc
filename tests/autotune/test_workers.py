"""Faults of configs and of devices, with real worker processes where those matter."""

import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

import ascmm
from ascmm.backends import DeviceFault
from tests.autotune.fake import Fake, FakeBackend
from tests.autotune.test_tuning import SHAPE, SIX_CONFIGS, tuned

SEGFAULT, HANG, LIE = ({"tile_m": 32, "tile_n": columns} for columns in (32, 64, 128))
HANG_S = 1000


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def alive(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return "(zombie)" not in Path(f"/proc/{pid}/status").read_text()
    return False


def failures(trials):
    return {
        (each.config["tile_m"], each.config["tile_n"]): each.measurement.status
        for each in trials
        if each.measurement.status != "ok"
    }


@pytest.fixture
def six(space_file):
    return {"backend": "npu", "families": "direct", "space": space_file(SIX_CONFIGS)}


@pytest.fixture
def instant_hangs(fake_in_workers, monkeypatch):
    """Each hang moves the clock on by HANG_S, so that timeouts can be far longer than anything real takes."""
    real_clock = time.monotonic
    monkeypatch.setattr("time.monotonic", lambda: real_clock() + HANG_S * fake_in_workers.hangs())


@pytest.mark.usefixtures("instant_hangs")
def test_a_run_goes_on_through_a_segfault_a_hang_and_a_lie(fake_in_workers, db, stored, six, caplog):
    fake = fake_in_workers
    fake.segfault, fake.hang, fake.lie = SEGFAULT, HANG, LIE
    winner = tuned(db, devices=[0, 1], **six).winner
    assert failures(stored()) == {(32, 32): "crashed", (32, 64): "timeout", (32, 128): "wrong"}
    assert "Segmentation fault" in {trial.measurement.reason[-18:] for trial in stored()}
    assert all(f"trial failed, {status}" in caplog.text for status in ("crashed", "timeout", "wrong"))
    assert winner.config["tile_m"] == 64
    assert not any(alive(pid) for pid, *_ in fake.runs())

    fake.journal.unlink()
    tuned(db, sampler="exhaustive", **six)  # another search, which walks into none of them
    assert fake.runs() and not any("direct tile_m=32" in config for *_, config, _ in fake.runs())


def test_a_known_crash_is_not_run_again_until_the_toolchain_changes(fake, db, six, monkeypatch):
    def crashes():
        return sum("tile_m=32 tile_n=32" in config for *_, config, _ in fake.runs())

    fake.fault = SEGFAULT
    tuned(db, **six)
    before = crashes()
    tuned(db, trials=99, **six)
    assert crashes() == before > 0
    monkeypatch.setattr("ascmm.provenance.cann_version", lambda: "9.9")
    tuned(db, **six)
    assert crashes() > before


@pytest.mark.parametrize("backend", ["sim", "npu"])
def test_the_config_after_one_that_poisons_the_device_is_not_blamed(fake, db, stored, six, backend):
    fake.poison = {"family": "norm"}
    tuned(db, **six | {"backend": backend})
    assert not failures(stored())


def test_a_broken_device_is_given_up_and_blames_no_config(fake, db, stored, caplog):
    fake.broken_devices = (0,)
    outcome = ascmm.tune([SHAPE, (1, 64, 64)], db, backend="npu", devices=[0, 1], trials=4)
    assert len(outcome.results) == 2
    assert not failures(stored())
    assert "Giving up device 0" in caplog.text


def test_losing_the_last_device_is_an_error(fake, db, stored):
    fake.broken_devices = (0, 1)
    with pytest.raises(ascmm.BackendError, match="fails again and again"):
        ascmm.tune([(m, 64, 64) for m in range(1, 6)], db, backend="npu", devices=[0, 1])
    assert not stored()


def test_a_broken_checker_blames_no_config(fake, db, stored, monkeypatch):
    def check(*arguments):
        raise DeviceFault("crashed", "the reference cannot be computed")

    monkeypatch.setattr(FakeBackend, "check", check)
    with pytest.raises(ascmm.BackendError, match="the reference cannot be computed"):
        tuned(db, trials=3)
    assert [trial.measurement.status for trial in stored()] == ["ok"] * 3


def test_a_device_that_will_not_open_leaves_no_file(fake_in_workers, db):
    fake_in_workers.locked_devices = (0,)
    with pytest.raises(ascmm.BackendError, match="another tuner holds device 0"):
        tuned(db, backend="npu")
    assert not db.exists()


@pytest.mark.usefixtures("instant_hangs")
def test_a_hang_does_not_hold_the_budget_past_one_timeout(fake_in_workers, db):
    fake_in_workers.hang = {}
    outcome = ascmm.tune([SHAPE], db, time_budget_s=0.5 * HANG_S, trial_timeout_s=0.9 * HANG_S)
    assert [each.reason for each in outcome.skipped] == ["the time budget ran out"]
    assert fake_in_workers.hangs() == 2  # the trial times out, and the probe of its device is cut short


@pytest.fixture
def driver(tmp_path):
    """Starts `ascmm-tune` on the fake, from a script with no __main__ guard."""
    (tmp_path / "shapes.csv").write_text("m,n,k\n" + "".join(f"{m},256,256\n" for m in range(16, 336, 16)))
    started = []

    def start(**faults):
        (tmp_path / "driver.py").write_text(
            "from pathlib import Path\n"
            "from ascmm.cli import tune_main\n"
            "from tests.autotune.fake import Fake, install\n"
            f"install(Fake(journal=Path('journal'), **{faults}), processes=True)\n"
            "tune_main()\n"
        )
        command = [sys.executable, "driver.py", "--shapes", "shapes.csv", "--jobs", "2", "--trials", "12"]
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
        started.append(subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_driver_and_its_hung_workers_at_once(driver, tmp_path, stored, number):
    journal = Fake(journal=tmp_path / "journal")
    process = driver(hang={"family": "direct"})
    wait_for(lambda: journal.hangs() == 2)
    process.send_signal(number)
    _, errors = process.communicate(timeout=30)  # a trial's timeout is 120 s
    wait_for(lambda: not any(alive(pid) for pid, *_ in journal.runs()), 10)
    assert len(stored()) == len(journal.runs()) - 2
    assert number == signal.SIGKILL or (process.returncode == 1 and "are saved" in errors)
    assert "Traceback" not in errors


def test_twenty_kills_at_random_moments_lose_only_the_trials_in_flight(fake, db, stored, space_file):
    shapes, chance, kills = [(m, 256, 256) for m in range(64, 704, 16)], random.Random(0), 20
    tune = partial(ascmm.tune, shapes=shapes, db=db, jobs=2, families="direct", space=space_file(SIX_CONFIGS), trials=6)
    fake.delay_s = 0.01
    tune(db=db.with_name("first.db"), shapes=shapes[:1])  # loads here what every fork would load again
    fake.journal.unlink()
    for _ in range(kills):
        goal = len(fake.runs()) + chance.randint(1, 6)
        process = multiprocessing.get_context("fork").Process(target=tune, daemon=True)
        process.start()
        wait_for(lambda goal=goal: len(fake.runs()) >= goal)
        time.sleep(chance.uniform(0, 0.01))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    fake.delay_s = 0
    assert len(tune().results) == len(shapes)
    trials = [(trial.problem, trial.config) for trial in stored()]
    timings = [run for run in fake.runs() if run[-1] != "1"]  # a check takes one sample
    assert len(trials) == len(set(trials)) == len(shapes) * 6
    assert len(timings) <= len(trials) + 2 * kills


def test_a_full_disk_ends_the_run_with_a_message_and_keeps_what_was_saved(fake, db, stored, monkeypatch):
    tuned(db, trials=2)
    connect = ascmm.db.reader.connect

    def cramped(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.execute("PRAGMA max_page_count = 1")  # SQLite raises it to the present size
        return connection

    with monkeypatch.context() as patch, pytest.raises(ascmm.AscmmError, match="disk is full"):
        patch.setattr("ascmm.db.reader.connect", cramped)
        tuned(db, trials=200, sampler="random")
    saved = len(stored())
    assert tuned(db, trials=saved + 2, sampler="random").new_trials == 2
