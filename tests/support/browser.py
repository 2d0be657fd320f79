"""Pages in Chromium, offline, and the checks that every page must pass."""

import shutil

import pytest

WIDTHS = (320, 1280)
HOSTILE = '</text></script><script>window.ran = 1</script><img src="x" onerror="window.ran = 1"> $\\frac{$ 猫'


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    from playwright.sync_api import sync_playwright

    flags = ["background-networking", "component-update", "sync", "quic"]
    with sync_playwright() as playwright:
        arguments = ["--no-first-run", *(f"--disable-{flag}" for flag in flags)]
        yield playwright.chromium.launch(executable_path=chromium, args=arguments)


@pytest.fixture
def visit(browser):
    """Opens a file, and fails the test if the page asks for anything else or logs an error."""
    pages, problems = [], []

    def open_page(path, width=1280, touch=False):
        pages.append(page := browser.new_page(offline=True, viewport={"width": width, "height": 800}, has_touch=touch))
        page.set_default_timeout(20_000)
        page.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))
        page.on("console", lambda message: message.type == "error" and problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error))
        page.goto(path.absolute().as_uri())
        settle(page)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert problems == []


def settle(page):
    """Waits for the layout that follows a change of size."""
    for _ in range(2):
        page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")


def too_wide(page):
    """What sticks out of the page or of its own box. Only a map in a `.scroll` may, which then shows that it does."""
    return page.evaluate(
        """() => [...document.querySelectorAll("html, main *:not(.scroll, .scroll *, svg *, select, input, input *)")]
            .filter((own) => own.checkVisibility() && (
                own.getBoundingClientRect().right > innerWidth + 0.5 ||
                (own.scrollWidth > own.clientWidth + 1 && own.clientWidth && !own.matches(".cells, .columns *"))))
            .map((own) => own.outerHTML.slice(0, 90))"""
    )


def illegible(page):
    """The figures' texts that are under ten pixels high on the screen, or are cut off at their figure's edge."""
    return page.evaluate(
        """() => [...document.querySelectorAll("svg text")].filter((text) => {
            const [own, all] = [text, text.ownerSVGElement].map((each) => each.getBoundingClientRect());
            const { a, b } = text.getScreenCTM() ?? {};
            return all.width && (parseFloat(getComputedStyle(text).fontSize) * Math.hypot(a, b) < 10 ||
                own.left < all.left - 2 || own.right > all.right + 2 ||
                own.top < all.top - 3 || own.bottom > all.bottom + 3);
        }).map((text) => text.textContent)"""
    )
