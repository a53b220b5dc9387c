import pytest

from tests.helpers import program


@pytest.fixture
def browser():
    executable = program("chromium")
    playwright = pytest.importorskip("playwright.sync_api")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    with playwright.sync_playwright() as driver:
        chromium = driver.chromium.launch(executable_path=executable, args=[*quiet, "--disable-gpu", "--no-first-run"])
        yield chromium
        chromium.close()


@pytest.fixture
def open_page(tmp_path, command, browser):
    """Runs `plbench leaderboard`, and shows its page on a laptop's screen. No script may fail or reach the network."""
    events = []

    def open_page(*arguments):
        status, _, message = command("leaderboard", *arguments, "--out", tmp_path / "page.html")
        assert status == 0, message
        page = browser.new_page(viewport={"width": 1280, "height": 720})
        for kind in ("pageerror", "dialog", "console"):
            page.on(kind, events.append)
        page.on("request", lambda request: request.url.startswith(("file:", "data:")) or events.append(request))
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield open_page
    assert not events
