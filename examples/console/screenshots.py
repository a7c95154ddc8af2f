"""Takes the manual's pictures of the console, from the demo. `make readme` runs it."""

import asyncio
import shutil
from pathlib import Path

from demo import demo
from playwright.async_api import async_playwright
from tasks import TAX

DOCS = Path(__file__).parents[2] / "docs"


async def main() -> None:
    async with demo() as client, async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = await browser.new_page(viewport={"width": 1200, "height": 970})
        await page.goto((await client.create_console_link()).url)
        task = page.get_by_role("link", name=TAX.goal)
        await task.wait_for()
        await page.screenshot(path=DOCS / "console-tasks.png")
        await task.click()
        await page.get_by_text("ROUND_HALF_UP").first.wait_for()
        await page.screenshot(path=DOCS / "console.png")


if __name__ == "__main__":
    asyncio.run(main())
