"""Headless Chromium from PATH, for pages on disk."""

import contextlib
import json
import os
import shutil
import time

import pytest

from autotest._report.html.page import write_html

ENTER, RIGHT, LEFT, DOWN, TAB = "\ue007", "\ue014", "\ue012", "\ue015", "\ue004"  # WebDriver's keys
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


class Page:
    def __init__(self, browser, folder):
        self.browser, self.path = browser, folder / "report.html"

    def open(self, content=None):
        if content:
            write_html(content, self.path)
        self.browser.get(self.path.as_uri())

    def one(self, selector):
        return self.browser.find_element("css selector", selector)

    def press(self, key):
        """Without scrolling to the element first, as `send_keys` would."""
        pytest.importorskip("selenium.webdriver").ActionChains(self.browser, duration=0).send_keys(
            key
        ).perform()

    def texts(self, selector):
        code = "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent.toWellFormed())"
        return self.browser.execute_script(code, selector)

    def search(self, words, field="#search"):
        self.one(field).clear()
        self.one(field).send_keys(words)

    def click(self, text, among="button"):
        """The first element of that tag whose text has `text`."""
        self.browser.find_element("xpath", f"//{among}[contains(., {json.dumps(text)})]").click()

    def visit(self, address):
        """As in a new tab."""
        self.browser.get("data:,")
        self.browser.get(address)

    def is_in_view(self, selector):
        """Whether its first line is on the screen, with nothing painted over it."""
        code = """const element = document.querySelector(arguments[0]), box = element.getBoundingClientRect();
            return [box.left + 10, box.right - 10].every((x) =>
              element.contains(document.elementFromPoint(x, box.top + 8)))"""
        return self.browser.execute_script(code, selector)

    @contextlib.contextmanager
    def sized(self, width, height=800):
        self.browser.set_window_size(width, height)
        try:
            yield
        finally:
            self.browser.set_window_size(1400, 1000)

    @property
    def is_too_wide(self):
        return self.browser.execute_script("return document.documentElement.scrollWidth > innerWidth")

    def expect(self, selector, texts):
        deadline = time.monotonic() + 10
        while self.texts(selector) != texts and time.monotonic() < deadline:
            time.sleep(0.05)
        assert self.texts(selector) == texts

    def unfold(self):
        code = "document.querySelectorAll('details').forEach(e => e.open = true)"
        for _ in range(3):  # scripts lie within findings, and those within causes
            self.browser.execute_script(code)
            self.expect("details[open] > summary:only-child", [])


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture
def page(browser, tmp_path):
    page = Page(browser, tmp_path)
    yield page
    asked, complaints = requests(browser), browser.get_log("browser")
    assert {url.partition("#")[0] for url in asked if not url.startswith("data:")} == {page.path.as_uri()}
    assert complaints == []
