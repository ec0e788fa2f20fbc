import os
import shutil

import pytest
from selenium import webdriver


@pytest.fixture(scope="package")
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
