"""Headless Chromium from PATH, for pages on disk."""

import contextlib
import json
import os
import shutil

import pytest

_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
)


@contextlib.contextmanager
def chromium(profile):
    webdriver = pytest.importorskip("selenium.webdriver")
    binary = shutil.which("chromium") or shutil.which("chromium-browser")
    if not (binary and (driver := shutil.which("chromedriver"))):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    as_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in (
        *_FLAGS,
        f"--user-data-dir={profile}",
        "--window-size=1400,1000",
        *["--no-sandbox"] * as_root,
    ):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def requests(browser):
    """The addresses that pages on disk have asked for since the last call."""
    events = (json.loads(each["message"])["message"] for each in browser.get_log("performance"))
    sent = (each["params"] for each in events if each["method"] == "Network.requestWillBeSent")
    return [each["request"]["url"] for each in sent if each["documentURL"].startswith("file:")]
