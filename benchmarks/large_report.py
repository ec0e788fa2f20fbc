"""Does the page stay quick with 10,000 shapes?

    python benchmarks/large_report.py

A database is filled, through `Store`, with 16 made-up trials and a winner for each shape of five models, and another
with a hundredth of the shapes. Each page is opened in headless Chromium. An action's time is the CPU time of the
page's main thread, layout included, and the best of three.
"""

import os
import random
import shutil
import tempfile
import time
from pathlib import Path

from selenium import webdriver

from ascmm.db.store import Store
from ascmm.hardware import make_target
from ascmm.operations import roofline_us
from ascmm.records import Config, Measurement, Origin, Problem, Provenance, Shape, Trial, Winner
from ascmm.report.page import write_page
from ascmm.search_spaces import default_config

SHAPES, TRIALS, MODELS, STEPS = 10_000, 16, 5, 20
ACTIONS = {
    "filter": "const box = document.querySelector('#why input'); box.value = box.value ? '' : 'm=16'; box.oninput()",
    "sort": "document.querySelector('#why th button').click()",
    "open a shape": "document.querySelector('#why td button').click()",
}


def fill(db, count):
    rng, target, provenance = random.Random(0), make_target(), Provenance()
    shapes, trials, winners = [], [], []
    for i in range(count):
        layer, problem = i // STEPS, Problem(8 * (1 + i % STEPS), 256 + 16 * (i // STEPS), 4096)
        shapes.append(Shape(problem, f"layer{layer}", 32, Origin(f"model{layer % MODELS}.csv", "#")))
        default, floor_us = default_config(problem, target), roofline_us(problem, target)
        times_us = {Config(default, swizzle=1 + j): floor_us * rng.uniform(1.1, 3) for j in range(TRIALS)}
        for config, time_us in times_us.items():
            shares = {pipe: rng.random() for pipe in ("mte2", "mte1", "cube", "fixpipe", "scalar")}
            trials.append(Trial(problem, target, config, provenance, Measurement("ok", time_us, pipe_shares=shares)))
        best = min(times_us, key=times_us.get)
        winners.append(Winner(problem, target, best, provenance, times_us[best], 0, 2 * floor_us, None, "mte2"))
    with Store(db) as store:
        store.add_shapes(shapes, target)
        store.add_trials(trials)
        for winner in winners:
            store.set_winner(winner)


def open_browser():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    for flag in flags + ["--no-sandbox"] * (os.geteuid() == 0):
        options.add_argument(flag)
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


def thread_ms(browser):
    browser.execute_script("document.body.getBoundingClientRect()")  # waits for layout
    metrics = browser.execute_cdp_cmd("Performance.getMetrics", {})["metrics"]
    return next(1e3 * each["value"] for each in metrics if each["name"] == "ThreadTime")


def measure(browser, folder, count):
    db, page = folder / f"{count}.db", folder / f"{count}.html"
    fill(db, count)
    start_s = time.process_time()
    write_page(db, page)
    figures = {"write (s)": time.process_time() - start_s, "file (MB)": page.stat().st_size / 1e6}
    for _ in range(3):
        browser.switch_to.new_window()
        browser.get(page.as_uri())
        browser.execute_cdp_cmd("Performance.enable", {})
        for name, script in {"load": None, **ACTIONS}.items():
            before_ms = thread_ms(browser)
            browser.execute_script(script) if script else browser.refresh()
            figures[f"{name} (ms)"] = min(thread_ms(browser) - before_ms, figures.get(f"{name} (ms)", float("inf")))
    return figures


def main():
    with tempfile.TemporaryDirectory() as name, open_browser() as browser:
        small, large = (measure(browser, Path(name), count) for count in (SHAPES // 100, SHAPES))
    print(f"{'shapes':20}{SHAPES // 100:10,}{SHAPES:10,}")
    for name in large:
        print(f"{name:20}{small[name]:10.1f}{large[name]:10.1f}")


if __name__ == "__main__":
    main()
