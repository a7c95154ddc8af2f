"""Fixtures for tests that bring images of their own."""

import io
import secrets
from contextlib import closing, suppress

import docker
import pytest

from tests.support.platforms import DRIVER, PLATFORM

BUILD_LABEL = "workcell.test-build"


@pytest.fixture(scope="session")
def engine():
    """For what a test must see or do past the service."""
    if DRIVER != "docker":
        pytest.skip("It needs a Docker Engine.")
    with closing(docker.from_env()) as client:
        yield client


@pytest.fixture(scope="session")
def build_image():
    """Builds from a Dockerfile's text. The images go when the session ends."""
    tags, engine = [], docker.from_env()

    def build(dockerfile, tag=None):
        tag = tag or f"workcell-test/built:{secrets.token_hex(6)}"
        text = f"{dockerfile}\nLABEL {BUILD_LABEL}={secrets.token_hex(6)}"
        built, _ = engine.images.build(
            fileobj=io.BytesIO(text.encode()), tag=tag, network_mode="none", forcerm=True
        )
        tags.append(built.labels[BUILD_LABEL])
        PLATFORM.publish(tag)
        return tag

    yield build
    for tag in tags:  # Newest first, which puts a derived image before its parent.
        for found in engine.api.images(filters={"label": f"{BUILD_LABEL}={tag}"}):
            with suppress(docker.errors.APIError):
                engine.api.remove_image(found["Id"], force=True)
    engine.close()
