"""Whose a sandbox is, and on what terms.

The guest keeps its claim for the next service, which believes it only for the signature. A spec
that has credentials is encrypted as well.
"""

import base64
import hmac
import json
from dataclasses import dataclass

from cryptography.fernet import Fernet

from sandbox_service.instance import Instance
from workcell.sandbox import v1 as pb


@dataclass(frozen=True)
class SandboxClaim:
    tenant: str
    request_id: str
    spec: pb.SandboxSpec

    def seal(self, sandbox_id: str, instance: Instance) -> str:
        spec = self.spec.SerializeToString()
        if self.spec.credentials:
            fields = ["", cipher(instance).encrypt(spec).decode()]
        else:
            fields = [base64.b64encode(spec).decode()]
        text = json.dumps([self.tenant, self.request_id, *fields])
        return f"{instance.sign(f'claim {sandbox_id} {text}')} {text}"

    @classmethod
    def unseal(cls, record: str, sandbox_id: str, instance: Instance) -> "SandboxClaim | None":
        if not record.isascii():
            return None
        signature, _, text = record.partition(" ")
        if not hmac.compare_digest(signature, instance.sign(f"claim {sandbox_id} {text}")):
            return None
        tenant, request_id, plain, *encrypted = json.loads(text)
        spec = cipher(instance).decrypt(encrypted[0]) if encrypted else base64.b64decode(plain)
        return cls(tenant, request_id, pb.SandboxSpec.FromString(spec))


def cipher(instance: Instance) -> Fernet:
    return Fernet(base64.urlsafe_b64encode(instance.key_for("claims")))
