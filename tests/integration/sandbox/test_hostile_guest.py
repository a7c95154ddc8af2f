"""A guest that lies or floods loses its sandbox, and harms nothing else."""

from contextlib import closing
from pathlib import Path

import pytest

from sandbox_service.drivers.docker.engine import labels_of
from sandbox_service.instance import Instance
from sandbox_service.lifecycle.claims import SandboxClaim
from sandbox_service.settings import SandboxSettings
from tests.support.sandboxes import MIB, Box, Stub, containers_of, create, refused, resident_bytes
from tests.support.services import DEBIAN_IMAGE, ServiceProcess, eventually
from workcell.sandbox import v1 as pb

GUEST = Path(__file__).with_name("hostile_guest.py").read_text()
FAULTS = ["garbage", "flood", "stderr", "bad-exit"]
LIES = ["another-tenant", "another-sandboxs-record"]


@pytest.fixture(scope="module")
async def adopter(tmp_path_factory, engine):
    """A service that starts to find containers of its own, with stand-ins for their guests."""
    data_dir = tmp_path_factory.mktemp("hostile")
    claim = SandboxClaim("operator", "", pb.SandboxSpec(ttl={"seconds": 600}))
    with closing(Instance(SandboxSettings(data_dir=data_dir), ephemeral=False)) as instance:
        ids = {name: f"{instance.id}-{name}" for name in [*FAULTS, *LIES, "internal-error"]}
        records = {name: claim.seal(ids[name], instance) for name in ids}
    records["another-tenant"] = records["another-tenant"].replace("operator", "victim")
    records["another-sandboxs-record"] = records["flood"]
    for name, record in records.items():
        engine.containers.run(
            DEBIAN_IMAGE,
            ["python3", "-c", GUEST, name, record],
            name=f"workcell-{ids[name]}",
            labels=labels_of(instance),
            network_mode="none",
            log_config={"type": "none"},
            stdin_open=True,
            detach=True,
        )
    service = ServiceProcess("sandbox_service", data_dir, WORKCELL_POOL_SIZE=0)
    async with service, service.channel() as channel:
        yield service, await create(Stub(channel)), ids
    for container in containers_of(service):
        engine.api.remove_container(container["Id"], v=True, force=True)


def is_removed(service, sandbox_id):
    return all(sandbox_id not in found["Names"][0] for found in containers_of(service))


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_guest_that_breaks_the_protocol_is_removed(adopter, fault):
    service, bystander, ids = adopter
    box, before = Box(bystander.stub, ids[fault]), resident_bytes(service, "VmHWM")
    await box.stub.GetSandbox(pb.GetSandboxRequest(sandbox_id=box.id))
    with refused("NOT_FOUND", "SANDBOX_NOT_FOUND") as error:
        await box.run("true")
    assert "broke the protocol" in error.message
    await eventually(lambda: is_removed(service, box.id))
    assert resident_bytes(service, "VmHWM") - before < 50 * MIB
    assert await bystander.output("echo ok") == "ok\n"


async def test_an_internal_error_ends_only_its_own_call(adopter):
    service, bystander, ids = adopter
    box = Box(bystander.stub, ids["internal-error"])
    for _ in range(2):
        with refused("INTERNAL", "GUEST_FAILED") as error:
            await box.run("true")
        assert error.message == "The cause."
    assert not is_removed(service, box.id)


@pytest.mark.parametrize("lie", LIES)
async def test_a_guest_is_not_believed_about_its_owner(adopter, lie):
    service, bystander, ids = adopter
    for tenant in ("operator", "victim"):
        with refused("NOT_FOUND", "SANDBOX_NOT_FOUND"):
            request = pb.GetSandboxRequest(sandbox_id=ids[lie])
            await Stub(bystander.stub.channel, tenant).GetSandbox(request)
    await eventually(lambda: is_removed(service, ids[lie]))
