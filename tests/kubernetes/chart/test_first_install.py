"""The chart's defaults, on a cluster that ignores NetworkPolicies."""

import pytest

from tests.kubernetes.chart.support import WAIT_SECONDS, new_release, until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2 * WAIT_SECONDS)]


async def test_the_sandbox_service_refuses_to_start_and_its_cure_works(tmp_path):
    async with new_release(tmp_path) as release:
        await release.upgrade(
            {
                "tls": {"plaintext": True},
                "temporal": {"address": "unused.test:7233"},
                "agent": {"replicas": 0},
                "sandboxService": {"replicas": 1},
            }
        )

        async def last_words():
            for pod in await release.pods("sandbox-service"):
                for container in pod["status"].get("containerStatuses", ()):
                    return container["lastState"].get("terminated", {}).get("message")
            return None

        assert "WORKCELL_KUBERNETES_NETWORK=cut" in await until(last_words)

        await release.upgrade({"sandboxes": {"network": "cut"}})
        await release.wait_for("sandbox-service", 1)
