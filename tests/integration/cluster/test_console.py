"""The console in a cluster: a session holds on every replica, and schedules are listed."""

import pytest
from playwright.async_api import expect

from tests.integration.cluster.support import as_tenant
from tests.integration.console.support import follow, link, open_console
from tests.support.services import WAIT_SECONDS

pytestmark = pytest.mark.slow

TIMEOUT_MS = WAIT_SECONDS * 1000


async def test_a_link_from_one_replica_signs_in_at_another(cluster, browser, tmp_path):
    replica = cluster.replicas[0]
    for tenant, timing in (("early", {"cron": "@yearly"}), ("late", {"cron": "@monthly"})):
        task = {"goal": f"<b>Tidy up</b> for {tenant}."}
        await as_tenant(replica, tenant).rpc("CreateSchedule", timing=timing, task=task)
    async with (
        open_console(replica, tmp_path / "one", **cluster.variables) as one,
        open_console(replica, tmp_path / "two", **cluster.variables) as two,
        await browser.new_context(base_url=two.url) as context,
    ):
        page, url = await context.new_page(), await link(one)
        await follow(page, url.replace(one.url, two.url))
        key = await page.evaluate("localStorage['workcell-session']")
        [cookie] = await context.cookies()
        session = {"workcell-session": key, "cookie": f"{cookie['name']}={cookie['value']}"}
        assert (await one.http.get("/console/queue", headers=session)).status_code == 200
        code = {"code": url.partition("=")[2]}
        again = await one.http.post("/console/sign-in", data=code, headers=session)
        assert again.json()["error"]["reason"] == "LINK_EXPIRED"

        await page.get_by_role("link", name="Queue", exact=True).click()
        for tenant in ("early", "late"):
            row = page.get_by_role("row", name=f"<b>Tidy up</b> for {tenant}.")
            await row.get_by_role("button", name="Delete").click()
            await page.get_by_role("button", name="Confirm").click()
            await expect(row).to_have_count(0, timeout=TIMEOUT_MS)
            assert not (await as_tenant(replica, tenant).rpc("ListSchedules")).schedules

        assert (await one.http.post("/console/sign-out", headers=session)).status_code == 204
        await expect(page.get_by_label("Token")).to_be_visible(timeout=TIMEOUT_MS)
