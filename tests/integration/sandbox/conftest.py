import io
import secrets
from contextlib import closing, suppress

import docker
import pytest

from tests.support.sandboxes import CLEAN_UP, create, private_service
from tests.support.services import BUSYBOX_IMAGE, DEBIAN_IMAGE

BUILD_LABEL = "workcell.test-build"


@pytest.fixture(scope="session")
async def shared_service(tmp_path_factory):
    async with private_service(tmp_path_factory.mktemp("sandbox")) as service_and_stub:
        yield service_and_stub


@pytest.fixture(scope="session")
def stub(shared_service):
    return shared_service[1]


@pytest.fixture(scope="session", params=[DEBIAN_IMAGE, BUSYBOX_IMAGE], ids=["debian", "busybox"])
def image(request):
    return request.param


@pytest.fixture(scope="session")
async def shared_box(stub, image):
    async with await create(stub, image=image) as box:
        yield box


@pytest.fixture
async def box(shared_box):
    """A sandbox on each image, with no process and an empty workspace. Tests share it."""
    await shared_box.output(CLEAN_UP)
    return shared_box


@pytest.fixture
async def fresh_box(stub, image):
    """A sandbox on each image that no other test has used, as snapshots and epochs need."""
    async with await create(stub, image=image) as box:
        yield box


@pytest.fixture(scope="session")
def engine():
    """For what a test must see or do past the service."""
    with closing(docker.from_env()) as client:
        yield client


@pytest.fixture(scope="session")
def build_image(engine):
    """Builds from a Dockerfile's text. The images go when the session ends."""
    tags = []

    def build(dockerfile, tag=None):
        tag = tag or f"workcell-test/built:{secrets.token_hex(6)}"
        text = f"{dockerfile}\nLABEL {BUILD_LABEL}={secrets.token_hex(6)}"
        built, _ = engine.images.build(
            fileobj=io.BytesIO(text.encode()), tag=tag, network_mode="none", forcerm=True
        )
        tags.append(built.labels[BUILD_LABEL])
        return tag

    yield build
    for tag in tags:  # Newest first, which puts a derived image before its parent.
        for found in engine.api.images(filters={"label": f"{BUILD_LABEL}={tag}"}):
            with suppress(docker.errors.APIError):
                engine.api.remove_image(found["Id"], force=True)
