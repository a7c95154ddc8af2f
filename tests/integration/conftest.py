from contextlib import closing, suppress
from pathlib import Path

import docker
import pytest
from docker.errors import APIError, DockerException

from tests.support.platforms import DRIVER


@pytest.fixture(scope="session", autouse=True)
def no_volumes_left(tmp_path_factory):
    """A lasting service keeps its sandboxes' files for its next start, which no test gives it."""
    yield
    if DRIVER != "docker":
        return
    own = tmp_path_factory.getbasetemp()
    with suppress(DockerException), closing(docker.from_env()) as client:
        found = client.api.volumes({"label": "workcell.data-dir", "dangling": True})
        for volume in found["Volumes"] or []:
            # Podman lists what passes either filter.
            if Path(volume["Labels"].get("workcell.data-dir", "")).is_relative_to(own):
                with suppress(APIError):
                    client.api.remove_volume(volume["Name"])
