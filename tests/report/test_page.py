import os
import shutil
from dataclasses import replace

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from ascmm.errors import InputError
from ascmm.records import Problem, Shape
from ascmm.report.exporting import export
from ascmm.report.page import write_page
from tests.db.samples import NPU, PROBLEM, run, trial, winner

SCRIPT = "</td></svg><script>document.title = 'ran'</script>"
QKV, HEAD, BF16, FAILED = (Problem(16, 96, 64), Problem(128, 64, 64), Problem(16, 32, 32, "bf16"), Problem(7, 7, 7))


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    chromium, driver = shutil.which("chromium") or shutil.which("google-chrome"), shutil.which("chromedriver")
    if not (chromium and driver):
        (pytest.fail if "CI" in os.environ else pytest.skip)("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    flags = ["--headless", "--no-first-run", f"--user-data-dir={tmp_path_factory.mktemp('profile')}"]
    flags += [f"--disable-{part}" for part in ("gpu", "quic", "background-networking", "component-update", "sync")]
    for flag in flags + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    db = tmp_path_factory.mktemp("report") / "tuned.db"
    shapes = [Shape(QKV, SCRIPT, 10), Shape(HEAD, "=cmd()"), Shape(BF16, "$mlp^{$"), Shape(FAILED, "odd")]
    run(db, Shape(QKV), winner(16, 30.0, problem=QKV, target=NPU, vendor_us=45.0, tied=True), target=NPU)
    run(db, *shapes, winner(32, 12.0, problem=QKV), winner(16, 1200.0, problem=HEAD))
    run(
        db,
        *shapes,
        trial(32, 12.0, problem=QKV),
        trial(16, 9.0, problem=QKV),
        trial(16, status="crashed", reason=SCRIPT, problem=FAILED),
        trial(16, 100.0, problem=replace(BF16, dtype="fp16", out_dtype="fp16")),  # the hand rule's stand-in
        winner(16, 9.0, problem=QKV, baseline_us=12.0, bounding_pipe="mte2", spread_us=0.25),
        winner(16, 80.0, problem=BF16, baseline_us=100.0),
    )
    write_page(db, db.with_name("report.html"))
    return db.with_name("report.html")


@pytest.fixture
def page(browser, report):
    browser.set_window_size(1300, 1000)
    browser.get(report.as_uri())
    yield browser
    assert browser.get_log("browser") == []


def texts(page, selector):
    return [each.text for each in page.find_elements(By.CSS_SELECTOR, selector) if each.is_displayed()]


def test_the_page_stands_alone_and_users_text_stays_text(page):
    assert page.title == "ascmm report: tuned.db"
    assert len(page.find_elements(By.TAG_NAME, "script")) == 1
    links = page.execute_script("return [...document.querySelectorAll('[src], [href]')].map(e => e.src ?? e.href)")
    assert [link for link in links if not link.startswith(("data:", f"{page.current_url}#"))] == []
    assert texts(page, "#target-2 .shapes td:first-child") == [SCRIPT, "=cmd()", "$mlp^{$"]
    assert texts(page, "#target-2 .failures .text") == [SCRIPT]


def test_targets_are_apart_and_simulated_figures_are_marked(page):
    measured, simulated = texts(page, "article")
    assert "measured on the device" in measured and "simulated" not in measured
    assert "1.50x" in measured and "tie" in texts(page, "#target-1 .shapes summary")[0]
    assert "simulated, not measured" in simulated and "1.50x" not in simulated
    assert [title.removesuffix(" simulated") for title in texts(page, "#target-2 h3:has(.mark)")] == [
        "What changed since the last run",
        "Time saved per forward pass",
        "Latency against M",
        "Roofline",
        "Search progress",
        "Shapes",
    ]
    assert [chart.size["height"] > 200 for chart in page.find_elements(By.CSS_SELECTOR, "#target-2 svg")] == [True] * 3


def test_the_figures_are_those_of_the_database(page):
    assert texts(page, "#target-2 .saved b") == ["50.0 us"]  # 10 x (12 - 9) + (100 - 80)
    assert texts(page, "#target-2 .passes td") == ["16", "2", "220.0 us", "170.0 us", "50.0 us", "23%"]
    row = texts(page, "#target-2 .shapes tbody tr:first-child :is(td:not(:has(summary)), summary)")
    assert "|".join(row[1:]) == "16|96|64|fp16|10|direct 16x256x64 stale|9.0|0.25|1.33x||0%|mte2"
    assert texts(page, "#target-2 .changes td:is(:first-child, :last-child)") == ["replaced", "-25.0%", "new", ""]
    assert texts(page, "#target-2 .unwon td") == [str(FAILED), "odd"]


def test_columns_sort_by_value_with_empty_cells_last(page):
    def click(column):
        page.find_element(By.CSS_SELECTOR, f"#target-2 .shapes th:nth-child({column}) button").click()
        return texts(page, f"#target-2 .shapes td:nth-child({column})")

    assert click(8) == ["9.0", "80.0", "1,200.0"]
    assert click(8) == ["1,200.0", "80.0", "9.0"]
    assert click(10) == ["1.25x", "1.33x", ""]
    assert click(10) == ["1.33x", "1.25x", ""]
    assert click(5) == ["bf16", "fp16", "fp16"]


def test_the_filter_narrows_the_shapes(page):
    page.find_element(By.CSS_SELECTOR, "#target-2 input").send_keys("BF16 mlp")
    assert texts(page, "#target-2 .shapes td:first-child") == ["$mlp^{$"]


def test_the_page_fits_a_phone(page):
    page.set_window_size(500, 800)
    assert page.execute_script("const e = document.documentElement; return e.scrollWidth <= e.clientWidth")


@pytest.mark.parametrize(
    "records, words",
    [
        ([], "no results yet"),
        ([Shape(PROBLEM)], "1 shape without a winner"),
        ([trial(16, status="timeout", reason="hung")], "hung"),
    ],
)
def test_a_database_without_winners_has_a_page(tmp_path, records, words):
    write_page(run(tmp_path / "tuned.db", *records), tmp_path / "report.html")
    assert words in (tmp_path / "report.html").read_text()


def test_a_snapshot_has_a_page_that_claims_no_history(cli, tmp_path):
    export(run(tmp_path / "tuned.db", Shape(PROBLEM), winner(16, 50.0)), tmp_path / "serve.db")
    result = cli("report", "--db", "serve.db", "--html", "report.html")
    assert (result.returncode, result.stdout) == (0, "Wrote report.html.\n")
    text = (tmp_path / "report.html").read_text()
    assert "direct 16x256x64" in text and "What changed" not in text


def test_the_page_never_replaces_its_database(tmp_path):
    db = run(tmp_path / "tuned.db", winner(16, 5.0))
    with pytest.raises(InputError, match="being read"):
        write_page(db, db)
