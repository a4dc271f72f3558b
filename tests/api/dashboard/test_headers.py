"""The response headers that protect the dashboard from other web pages."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from tests.api.dashboard.pages import KEYS

pytestmark = pytest.mark.browser


@pytest.fixture
def other_site(tmp_path):
    """The address of a site on another loopback port, which serves the files in `tmp_path`."""
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}/"
        site.shutdown()


@pytest.mark.parametrize("path", ["", "dashboard/index.html"])
def test_another_site_cannot_frame_the_dashboard(browser, server, other_site, tmp_path, path):
    address = server.url.removesuffix("v1/") + path
    (tmp_path / "index.html").write_text(f'<iframe src="{address}"></iframe>')
    with browser.new_context(http_credentials={"username": "alice", "password": KEYS["alice"]}) as context:
        page = context.new_page()
        page.goto(address)
        expect(page.locator(".brand")).to_have_text("Arbor")
        with page.expect_console_message(lambda message: "frame-ancestors 'none'" in message.text):
            page.goto(other_site)
        assert page.frame_locator("iframe").locator(".brand").count() == 0


@pytest.mark.parametrize("path", ["", "dashboard/main.js", "dashboard/vendor/preact/preact.mjs"])
def test_every_file_is_sent_with_the_strict_policy(server, path):
    headers = server.http.get(server.url.removesuffix("v1/") + path).headers
    assert headers["Content-Security-Policy"] == (
        "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    assert (headers["X-Content-Type-Options"], headers["Referrer-Policy"]) == ("nosniff", "same-origin")


@pytest.mark.parametrize("name", ["__init__.py", "vendor", "vendor/%2e%2e/%2e%2e/app.py"])
def test_only_the_pages_own_files_are_served(server, name):
    assert server.http.get(f"{server.url.removesuffix('v1/')}dashboard/{name}").status_code == 404
