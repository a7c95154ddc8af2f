"""Whose a sandbox is, and on what terms.

The guest keeps its claim for the next service, which believes it only for the signature.
"""

import base64
import hmac
import json
from dataclasses import dataclass

from sandbox_service.instance import Instance
from workcell.sandbox import v1 as pb


@dataclass(frozen=True)
class Claim:
    tenant: str
    request_id: str
    spec: pb.SandboxSpec

    def seal(self, sandbox_id: str, instance: Instance) -> str:
        spec = base64.b64encode(self.spec.SerializeToString()).decode()
        text = json.dumps([self.tenant, self.request_id, spec])
        return f"{instance.sign(f'claim {sandbox_id} {text}')} {text}"

    @classmethod
    def unseal(cls, record: object, sandbox_id: str, instance: Instance) -> "Claim | None":
        if not isinstance(record, str) or not record.isascii():
            return None
        signature, _, text = record.partition(" ")
        if not hmac.compare_digest(signature, instance.sign(f"claim {sandbox_id} {text}")):
            return None
        tenant, request_id, spec = json.loads(text)
        return cls(tenant, request_id, pb.SandboxSpec.FromString(base64.b64decode(spec)))
