"""Opens the HTML pages in a headless browser."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest

BROWSER_NAMES = ("chromium", "chromium-browser", "google-chrome")


@contextmanager
def open_page(path, width=1200, height=900):
    """Yield a Playwright page that shows `path`. Fail if it logs an error or requests anything but itself."""
    sync_api = pytest.importorskip("playwright.sync_api")
    executable_path = next(filter(None, map(shutil.which, BROWSER_NAMES)), None)
    if executable_path is None:
        pytest.skip(f"no browser is on PATH; install one of {', '.join(BROWSER_NAMES)}")
    url = Path(path).resolve().as_uri()
    errors = []
    requested_urls = []
    with sync_api.sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable_path, args=["--disable-gpu", "--disable-quic"])
        page = browser.new_page(viewport={"width": width, "height": height}, offline=True)
        page.on("pageerror", lambda error: errors.append(str(error)))
        page.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)
        page.on("request", lambda request: requested_urls.append(request.url))
        page.goto(url)
        yield page
        browser.close()
    assert errors == []
    assert [requested for requested in requested_urls if not requested.startswith("data:")] == [url]
