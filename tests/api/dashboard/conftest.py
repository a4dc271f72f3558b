"""Fixtures that open the dashboard in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.api.dashboard.pages import KEYS
from tests.servers import BROWSER_FLAGS

expect.set_options(timeout=60_000)


@pytest.fixture(scope="package")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "install Chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=BROWSER_FLAGS)


@pytest.fixture(scope="module")
def server(server_type, tmp_path_factory):
    config = {"api_keys": KEYS, "limits": {"models": 8}}
    with server_type(tmp_path_factory.mktemp("watched"), config, KEYS["alice"]) as server:
        yield server


@pytest.fixture
def visit(browser):
    """Opens the dashboard at a run or an address. A script error or a request elsewhere fails the test."""
    contexts, errors = [], []

    def visit(server, where="", user="alice", width=1400, **settings):
        home, login = server.url.removesuffix("v1/"), {"username": user, "password": KEYS[user]}
        size = {"width": width, "height": 900}
        contexts.append(browser.new_context(http_credentials=login, viewport=size, **settings))
        page = contexts[-1].new_page()
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "Security Policy" in message.text and errors.append(message.text))
        page.on("request", lambda request: request.url.startswith(home) or errors.append(request.url))
        page.goto(home + (where if isinstance(where, str) else f"#/runs/{where.job_id}"))
        return page

    yield visit
    for context in contexts:
        context.close()
    assert errors == []
