"""Real headless Chromium. A test module takes the fixture with `from tests.support.browser import browser`."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.support.files import lacking

PHONE = {"viewport": {"width": 390, "height": 844}, "is_mobile": True, "has_touch": True}


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        named = (os.environ.get("MRC_BROWSER"), "chromium", "google-chrome", playwright.chromium.executable_path)
        program = next(filter(None, map(shutil.which, filter(None, named))), None)
        if not program:
            lacking("needs Chromium on the PATH, or MRC_BROWSER")
        yield playwright.chromium.launch(executable_path=program)


def watched_page(browser, allowed=(), **options):
    """A new page, and a list that gathers its errors and its requests to any address not starting as `allowed`."""
    page, faults = browser.new_page(**options), []
    own = ("file:", "data:", "blob:", *allowed)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
    return page, faults
