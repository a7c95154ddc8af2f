"""The signed record that a guest keeps for the next service."""

import base64
import json
from contextlib import closing

from sandbox_service.instance import Instance
from sandbox_service.lifecycle.claims import SandboxClaim
from sandbox_service.settings import SandboxSettings
from workcell.sandbox import v1 as pb

SECRET = b"tok-abab-abab"


def test_the_record_that_the_guest_keeps_hides_credentials(tmp_path):
    spec = pb.SandboxSpec(credentials=[pb.Credential(host="h", value=SECRET.decode())])
    claim = SandboxClaim("tenant", "request", spec)
    with closing(Instance(SandboxSettings(data_dir=tmp_path), ephemeral=True)) as instance:
        record = claim.seal("id", instance)
        assert SandboxClaim.unseal(record, "id", instance) == claim
    fields = json.loads(record.partition(" ")[2])[2:]
    assert not any(SECRET in base64.urlsafe_b64decode(field) for field in fields)
