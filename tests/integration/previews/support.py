"""Starts the test app in a sandbox, and visits its previews."""

from datetime import timedelta
from pathlib import Path

import httpx

from tests.support.sandboxes import create
from workcell.sandbox import v1 as pb

PORT = 8000
APP = Path(__file__).with_name("app.py").read_text()


async def start_app(box, exec_id="app"):
    await box.exec(argv=["python3", "-c", APP, str(PORT)], exec_id=exec_id, background=True).read()
    assert (await box.exec(exec_id=exec_id).read()).stdout.startswith(b"listening")


async def sandbox_with_app(stub):
    await start_app(box := await create(stub))
    return box


async def preview(box, port=PORT, seconds=0):
    request = pb.CreatePreviewRequest(sandbox_id=box.id, port=port, ttl=timedelta(seconds=seconds))
    return (await box.stub.CreatePreview(request)).url


def visitor():
    """Sends every host's requests to loopback, over shared connections, as a proxy would."""

    async def to_loopback(request):
        request.url = request.url.copy_with(host="127.0.0.1")

    return httpx.AsyncClient(event_hooks={"request": [to_loopback]}, trust_env=False, timeout=60)
