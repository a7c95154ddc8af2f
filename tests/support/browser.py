"""The system's Chromium, driven by Playwright. A make target installs it."""

import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright

# Names under `.test` lead to loopback, as those under `localhost` do, and no other name resolves.
HOSTS = "MAP *.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE *.localhost"


@asynccontextmanager
async def chromium():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "These tests need Chromium on the PATH."
    arguments = ["--no-proxy-server", f"--host-resolver-rules={HOSTS}, EXCLUDE 127.0.0.1"]
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=arguments)
        try:
            yield browser
        finally:
            await browser.close()
