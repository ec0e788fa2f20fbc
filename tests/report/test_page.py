"""The page, in a real browser."""

from dataclasses import replace

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from ascmm.db.store import Store
from ascmm.errors import InputError
from ascmm.problems import UNREAD, KernelProblem, Origin, Problem, Shape
from ascmm.records import Config, Measurement
from ascmm.report.exporting import export
from ascmm.report.page import write_page
from tests.db.samples import NPU, PROBLEM, SIM, config, run, trial, winner
from tests.report.samples import let_days_pass, printed

SCRIPT = "</script><img src=x onerror=\"document.title = 'ran'\">" + "_long" * 12
UP, HEAD, ONE, ELEVEN = Problem(16, 96, 64), Problem(16, 999, 64), Problem(1, 6144, 4096), Problem(11, 6144, 4096)
FAILED, FP8, RELU = Problem(160, 7, 7), Problem(16, 4096, 4096, "fp8"), KernelProblem("relu", {"n": 4096})
LLAMA, QWEN = Origin("/llama/config.json", "tp 1#a", 16), Origin("/qwen/config.json", "tp 1#b", 16)
LIST = Origin("/list.csv", "#c")
EXPERTS, GONE = Problem(128, 48, 64, groups=4), Problem(16, 80, 80)
SIXTEEN = replace(SIM, cores=16)
TUNED = Config(config(16), swizzle=4)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    db = tmp_path_factory.mktemp("report") / "tuned.db"
    shapes = [Shape(UP, "up", 10, LLAMA), Shape(HEAD, "head", 1, LLAMA), Shape(UP, SCRIPT, 3, QWEN)]
    shapes += [Shape(each, "qkv", 1, LIST) for each in (ONE, ELEVEN, FAILED)] + [Shape(RELU, "act", 2, LIST)]
    shapes += [Shape(Problem(m, 32, 32), "filler", 1, LIST) for m in range(200, 220)]
    shapes += [Shape(EXPERTS, "tp1.expert_gate_up", 1, LLAMA), Shape(GONE, "o", 0, LLAMA)]
    old = replace(winner(16, 12.0, problem=UP), config=Config(TUNED, swizzle=1))
    run(db, *shapes, old, winner(16, 30.0, problem=HEAD), winner(16, 1200.0, problem=ONE))
    let_days_pass(run(db, winner(16, 3.0, problem=GONE)))
    run(db, *shapes[:2], winner(16, 7.0, problem=UP, target=SIXTEEN), target=SIXTEEN)
    measured = [winner(16, 30.0, problem=UP, target=NPU, vendor_us=24.0, baseline_us=90.0, tied=True, spread_us=0.5)]
    for tile_m, samples_us in (16, (29.5, 30.0, 30.5)), (32, (29.0, 30.3, 32.0)):
        timing = Measurement("ok", samples_us[1], samples_us=samples_us, pipe_shares={"mte2": 0.9, "cube": 0.2})
        measured.append(replace(trial(tile_m, problem=UP, target=NPU), measurement=timing))
    run(db, shapes[0], replace(measured[0], bounding_pipe="mte2"), *measured[1:], target=NPU)
    run(
        db,
        *shapes,
        trial(16, status="crashed", reason=SCRIPT, problem=FAILED),
        replace(winner(16, 9.0, problem=UP, baseline_us=12.0), config=TUNED),
        winner(16, 30.001, problem=HEAD, baseline_us=60.0),
        winner(16, 80.0, problem=ELEVEN, baseline_us=100.0),
        *(trial(tile_m, 80.0, problem=ELEVEN) for tile_m in (16, 32)),
        *(trial(tile_m, time_us, problem=HEAD) for tile_m, time_us in [(16, 30.001), (32, 45.0)]),
    )
    run(db, *shapes, winner(16, 2.0, problem=RELU))  # a second command in the same night
    run(db, *shapes)  # and one that finds nothing to do
    with Store(db) as store:
        store.drop_winner(GONE, SIM)
        store.add_shapes([Shape(FP8, "gate", 1, QWEN)], SIM, skipped="fp8 is not supported")
        store.add_shapes([Shape(KernelProblem(UNREAD, {"line": 7}), "", 2, LIST)], SIM, skipped="an unknown dtype")
    write_page(db, db.with_name("report.html"))
    return db.with_name("report.html")


def visit(browser, path, target=SIM, width=1200, theme="light"):
    screen = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
    features = [{"name": "prefers-color-scheme", "value": theme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
    browser.get("about:blank")
    browser.get(path.as_uri() + (f"#target={target}" if target else ""))


@pytest.fixture
def page(browser, report):
    visit(browser, report)
    yield browser
    assert browser.get_log("browser") == []


def texts(page, selector):
    script = (
        "return [...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility()).map(e => e.innerText)"
    )
    return [" ".join(text.split()) for text in page.execute_script(script, selector)]


def find(page, selector):
    return page.find_element(By.CSS_SELECTOR, selector)


def press(page, *keys):
    ActionChains(page).send_keys(*keys).perform()
    return page.switch_to.active_element


def test_the_page_stands_alone_and_users_text_stays_text(page):
    find(page, "summary").click()
    WebDriverWait(page, 10, 0.05).until(lambda _: len(page.find_elements(By.CSS_SELECTOR, ".chart svg")) == 3)
    find(page, "#search td button").click()
    assert SCRIPT in texts(page, "dialog")[0] and SCRIPT in texts(page, "#why")[0]
    assert page.title == "ascmm report: tuned.db" and len(page.find_elements(By.CSS_SELECTOR, "script, img")) == 1
    assert page.execute_script("return performance.getEntriesByType('resource')") == []


def test_a_simulated_page_says_first_that_a_server_would_use_none_of_it(page):
    assert texts(page, "main")[0].startswith(
        "A server would use none of these winners, because their times are simulated"
    )
    llama, qwen, listed = texts(page, "#gain .card")
    assert llama.startswith("llama, tp 1 simulated No gain") and not texts(page, "#gain .good")
    assert "hand rule" not in texts(page, "#gain")[0] and "×" not in texts(page, "#gain")[0]
    assert qwen.endswith("16 ≥ 48.1 µs 100%") and "2 rows of its file" in listed


def test_measured_times_come_first_and_are_set_against_the_vendor(page, report):
    visit(page, report, target=None)
    assert "0.80× the vendor's op" in texts(page, "#time")[0] and "simulated" not in texts(page, "main")[0]
    find(page, "#target select").send_keys(Keys.DOWN)
    assert texts(page, "nav .tag") == ["simulated"] and "0.80×" not in texts(page, "main")[0]


def test_the_time_goes_by_count_and_a_layer_that_is_not_tuned_has_its_share(page):
    up, head, *_ = texts(page, "#time .card:first-child tbody tr")
    assert up.startswith("up 16x96x64 fp16 no: estimate 10 9.0 µs 90.0 µs 75%") and "30.0 µs 25%" in head
    find(page, "#gain .card:nth-child(2) td button").click()
    shared, skipped = texts(page, "#time .card:first-child tbody tr")
    assert shared.startswith(f"{SCRIPT} 16x96x64 fp16 no: estimate 3 9.0 µs 27.0 µs 56%")
    assert "fp8 is not supported" in skipped and "≥ 21.1 µs 44%" in skipped
    assert texts(page, "#time .headline")[0].startswith("at least 48.1 µs in all, 56% of it in")
    assert texts(page, ".unread td") == ["list.csv, 2 rows from line 7", "an unknown dtype"]


def test_a_tie_names_its_rival_with_the_evidence(page, report):
    visit(page, report, NPU)
    find(page, "#why td button").click()
    assert texts(page, ".verdict")[0].startswith("Tied with direct 32x256x64 (+1.0%)")
    rows = texts(page, "dialog tbody tr")
    assert rows[0].endswith("30.00 spread 0.50 3 samples")
    assert rows[1] == "tied rival tile_m 16 → 32 30.30 spread 1.50 3 samples +1.0%"
    assert rows[2].startswith("the vendor's op") and rows[2].endswith("24.00 −20.0%")
    assert rows[4] == "mte2 loads from global memory 90%"


def test_core_counts_are_side_by_side(page):
    assert texts(page, "#cores th") == ["Shape", "20 cores", "16 cores"]  # no whole step is tuned on both
    assert texts(page, "#cores .models") == ["llama, tp 1; qwen, tp 1"]
    assert texts(page, "#cores td.n") == ["9.0 µs +28.6%", "7.0 µs fastest"]


def test_changes_are_those_of_a_whole_night_and_name_their_models(page):
    assert texts(page, "#changes h3") == ["Winners: 1 withdrawn, 1 replaced, 2 new simulated"]
    replaced = texts(page, "#changes tbody tr")[1]
    assert replaced.endswith("llama, tp 1; qwen, tp 1 replaced swizzle 1 → 4 12.0 µs 9.0 µs −25.0%")
    find(page, "#changes select").send_keys(Keys.DOWN)
    page.refresh()
    assert texts(page, "#changes h3") == ["Winners: 4 new simulated"]


def test_the_filter_matches_whole_sizes_and_what_is_shown(page):
    for query, sizes in {
        "m=16": ["16x96x64", "16x999x64", "128x48x64", "16x80x80", "16x4096x4096"],
        "M = 1": ["1x6144x4096"],
        "1 × 6,144 × 4,096": ["1x6144x4096"],
        "6144x4096 QKV": ["1x6144x4096", "11x6144x4096"],
        "relu n=4096": ["relu"],
        "head direct 16x256x64": ["16x999x64"],
        "tile_m=16 swizzle=4": ["16x96x64"],
        "16x96x64 fp16\tqwen, tp 1": ["16x96x64"],
        "128x48x64 fp16 groups=4": ["128x48x64"],
        "stagger": [],
    }.items():
        page.execute_script("arguments[0].select()", find(page, "#why input"))
        page.execute_cdp_cmd("Input.insertText", {"text": query})  # as a paste does: a key at a time is slow
        assert [text.split()[0] for text in texts(page, "#why td button + small")] == sizes
    assert texts(page, "#why [role=status]") == ["No shape matches “stagger”."]


def test_back_finds_the_page_as_it_was_left(page):
    find(page, "#why input").send_keys("1x6144x4096")
    page.get("about:blank")
    page.back()
    assert find(page, "#why input").get_property("value") == "1x6144x4096"
    assert len(texts(page, "#why tbody tr")) == 1


def test_long_tables_come_in_parts_and_sort_whole_with_empty_cells_last(page):
    assert len(texts(page, "#why tbody tr")) == 15
    for expected in ["1.20 ms", "80.0 µs", "30.0 µs"], ["2.0 µs", "9.0 µs", "30.0 µs"]:
        find(page, "#why th:nth-child(3) button").click()
        assert texts(page, "#why td:nth-child(3)")[:3] == expected
    find(page, "#why .link").click()
    assert len(texts(page, "#why tbody tr")) == 29 and not texts(page, "#why .link")


def test_a_tie_is_the_closest_rival_and_the_order_outlasts_the_filter_and_a_reload(page):
    def margins():
        return list(filter(None, texts(page, "#why td:nth-child(5)")[:2]))

    for _ in range(2):
        find(page, "#why th:nth-child(5) button").click()
    assert margins() == ["same", "+50.0%"]
    find(page, "#why input").send_keys("f")
    assert margins() == ["same", "+50.0%"]
    page.refresh()
    assert margins() == ["same", "+50.0%"] and texts(page, "#why th[aria-sort=ascending]") == ["Next rival"]


def test_back_closes_a_dialog_and_then_leaves_the_page(page):
    def wait_until(is_open):
        WebDriverWait(page, 10, 0.02).until(
            lambda _: bool(texts(page, "dialog")) == ("shape=" in page.current_url) == is_open
        )

    opener = find(page, "#why td button")
    for close in page.back, lambda: press(page, Keys.ESCAPE):
        opener.click()
        close()
        wait_until(is_open=False)
        assert page.switch_to.active_element == opener
    page.forward()
    wait_until(is_open=True)
    page.back()
    page.back()
    assert page.current_url == "about:blank"


def test_show_more_moves_the_focus_to_what_it_adds(browser, tmp_path):
    shapes = [Shape(Problem(1, 16 + i, 16), "up", 1, Origin(f"/model{i // 4}.csv", "#")) for i in range(20)]
    write_page(run(tmp_path / "tuned.db", *shapes), tmp_path / "report.html")
    visit(browser, tmp_path / "report.html")
    for part, first_added in ("gain", "model4.csv"), ("why", "up 1x28x16"):
        find(browser, f"#{part} .link:not([hidden])").click()
        assert texts(browser, ":focus")[0].startswith(first_added)


def test_the_keyboard_reaches_a_shape_and_focus_stays_in_view(page):
    assert press(page, Keys.TAB * 4).text == "Why"
    opener = press(page, Keys.ENTER, Keys.TAB, "head", Keys.TAB * 8)
    assert opener.text == "head"
    press(page, Keys.ENTER)
    assert texts(page, "dialog h2")[0].startswith("16x999x64")
    assert press(page, Keys.ESCAPE) == opener and not texts(page, "dialog")
    in_view = """const box = document.activeElement.getBoundingClientRect();
                 return document.activeElement.contains(document.elementFromPoint(box.left + 2, box.top + 2))"""
    for _ in range(12):
        page.switch_to.active_element.send_keys(Keys.SHIFT, Keys.TAB)
        assert page.execute_script(in_view)


def test_nothing_scrolls_sideways_on_a_phone(page, report):
    visit(page, report, width=390)
    find(page, "#gain .card:nth-child(2) td button").click()
    assert texts(page, "#time tbody tr")[0].endswith("27.0 µs 3 × 9.0 µs 56%")
    find(page, "#time td button").click()
    boxes = "[...document.querySelectorAll('html, nav, dialog, .scroll')]"
    assert page.execute_script(f"return {boxes}.filter(e => e.scrollWidth > e.clientWidth).length") == 0


def test_on_a_phone_changes_keep_their_times_and_names_stay_whole(page, report):
    visit(page, report, width=390)
    assert texts(page, "#changes tbody tr")[1].endswith("−25.0% was 12.0 µs now 9.0 µs")
    broken = page.execute_script("""
        const broken = [], walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
        while (walker.nextNode()) {
            for (const word of walker.currentNode.data.matchAll(/\\w+/g)) {
                const range = new Range();
                range.setStart(walker.currentNode, word.index);
                range.setEnd(walker.currentNode, word.index + word[0].length);
                if (range.getClientRects().length > 1) broken.push(word[0]);
            }
        }
        return broken""")
    assert broken == []


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_text_is_legible_in_both_themes(page, report, theme):
    visit(page, report, theme=theme)
    darkest, contrast = page.execute_script("""
        const linear = (value) => ((value / 255 + 0.055) / 1.055) ** 2.4;
        const light = (colour) => {
            const [red, green, blue] = colour.match(/[\\d.]+/g).map(linear);
            return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05;
        };
        const back = (e) => { const colour = getComputedStyle(e).backgroundColor;
                              return colour.startsWith("rgba") ? back(e.parentElement) : light(colour) };
        const all = [...document.querySelectorAll("body *:not(i)")];
        const ratios = all.map((e) => light(getComputedStyle(e).color) / back(e));
        return [back(document.body), Math.min(...ratios.map((ratio) => Math.max(ratio, 1 / ratio)))]""")
    assert (darkest < 0.2) == (theme == "dark") and contrast >= 4.5


def test_an_alert_leads_to_its_shapes(page):
    assert texts(page, "#alerts button") == ["1 shape withdrawn", "5 shapes stale"]
    for alert, shapes in zip(page.find_elements(By.CSS_SELECTOR, "#alerts button"), [1, 5], strict=True):
        alert.send_keys(Keys.ENTER)
        assert len(texts(page, "#why tbody tr")) == shapes


@pytest.mark.parametrize(
    "records, words",
    [
        ([], "no results yet"),
        ([Shape(PROBLEM)], "no config has passed yet"),
        ([trial(16, status="timeout", reason="hung")], "hung"),
    ],
)
def test_a_database_without_winners_has_a_page(browser, tmp_path, records, words):
    write_page(run(tmp_path / "tuned.db", *records), tmp_path / "report.html")
    visit(browser, tmp_path / "report.html")
    assert words in texts(browser, "body")[0] and browser.get_log("browser") == []


def test_a_snapshot_has_a_page_that_claims_no_rival(browser, tmp_path):
    export(run(tmp_path / "tuned.db", Shape(PROBLEM), winner(16, 50.0)), tmp_path / "serve.db")
    assert printed(tmp_path / "serve.db", "--html", tmp_path / "report.html") == f"Wrote {tmp_path}/report.html.\n"
    visit(browser, tmp_path / "report.html")
    find(browser, "#why td button").click()
    assert texts(browser, ".verdict") == ["This file holds no trial of another config."]


def test_the_page_never_replaces_its_database(tmp_path):
    db = run(tmp_path / "tuned.db", winner(16, 5.0))
    with pytest.raises(InputError, match="being read"):
        write_page(db, db)
