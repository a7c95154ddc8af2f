"""The real package managers find their downloads where the setup cache puts them."""

import pytest

from tests.integration.verification.support import package
from tests.support.stack import DONE, workspace
from tests.support.web import THROUGH_THE_GATE, Handler, publish, serving

pytestmark = pytest.mark.slow

# By manager: how to install it, and a download that OFFLINE keeps from the registry.
MANAGERS = {
    "uv": ("pip install -q uv", "uv pip install $OFFLINE --target /tmp/d six==1.17.0"),
    "npm": ("true", "npm install $OFFLINE --no-audit"),
    "pnpm": (
        "npm install -g pnpm@10.28.0",
        "pnpm install $OFFLINE --store-dir ~/.cache/pnpm-store",
    ),
    "yarn": ("npm install -g yarn@1.22.22", "yarn install $OFFLINE"),
}


@pytest.mark.parametrize("manager", MANAGERS)
async def test_a_setup_that_has_to_run_again_downloads_nothing_twice(online, manager):
    install, download = MANAGERS[manager]
    files = {"package.json": package(dependencies={"ms": "2.1.3"}), manager: ""}
    for options in ("", "--offline"):
        task = await online.run(
            [DONE],
            workspace=workspace(files | {"options": options}),
            setup=[install, f"OFFLINE=$(cat options); {download}"],
            setup_allowed_hosts=["*"],
        )
        task.assert_succeeded()

    assert task.of("setup_cache")[0].downloads_reused


async def test_pip_downloads_nothing_twice_from_an_index_that_allows_caching(stack, tmp_path):
    paths = []

    class Caching(Handler):
        def end_headers(self):
            paths.append(self.path)
            self.send_header("Cache-Control", "max-age=600")
            super().end_headers()

    publish(tmp_path)
    with serving(tmp_path, handler=Caching) as site:
        index = f"--trusted-host 127.0.0.1 -i http://127.0.0.1:{site.server_port}/simple"
        for listed in ("tiny\n", "tiny>=1\n"):
            task = await stack.run(
                [DONE],
                workspace=workspace({"requirements.txt": listed}),
                setup=[f"pip install {index} --target ~/lib -r requirements.txt"],
                setup_allowed_hosts=["127.0.0.1"],
                sandbox={"env": THROUGH_THE_GATE},
            )
            assert "Successfully installed tiny" in task.of("setup")[0].output

    assert sum(path.endswith(".whl") for path in paths) == 1
