"""Headless Chromium. Use it with `from tests.browser import browser, page  # noqa: F401`."""

import shutil
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest

CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    # No name resolves, so that neither a page nor the browser itself can leave this machine.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
]


@contextmanager
def launch_chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("There is no `chromium` on PATH.")
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS) as launched,
    ):
        yield launched


@contextmanager
def open_browser_page(browser, **options):
    """Open a page in a new context, which records its uncaught errors and external requests."""
    with browser.new_context(**{"viewport": {"width": 1440, "height": 900}, **options}) as context:
        context.set_default_timeout(60_000)
        page = context.new_page()
        page.uncaught_errors, page.external_requests = [], []

        def record_external_request(request):
            url = urlsplit(request.url)
            if url.scheme in ("http", "https") and url.hostname not in ("127.0.0.1", "localhost"):
                page.external_requests.append(request.url)

        page.on("pageerror", lambda error: page.uncaught_errors.append(str(error)))
        page.on("request", record_external_request)
        yield page


# Not for the session: playwright holds an event loop, which would break later `asyncio.run` calls.
@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    with open_browser_page(browser) as opened:
        yield opened
