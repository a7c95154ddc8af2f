"""What an entry is found by. The keys are its checkpoint's labels, so the cache needs no table."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Self

from google.protobuf.json_format import MessageToDict

from agent_service.workspace.cache.calling import call
from agent_service.workspace.cache.programs import inventory
from agent_service.workspace.choosing import Chosen
from workcell._server.offloading import offload
from workcell.agent import v1 as pb

Digest = Callable[[bytes], bytes]
"""A keyed hash, since the tenant can list labels, and must not test a guess at a secret on them."""

MARK = {"workcell.setup-cache": "true"}
# Raise it if entries of earlier releases would be misread, or lack what a setup now leaves.
FORMAT = 1
_WITHOUT_EFFECT = ("ttl", "labels", "pause_on_expiry")


@dataclass(frozen=True)
class Keys:
    scope: str
    """All that the setup is given and may reach. Nothing passes from one scope to another."""
    commands: str
    project: str
    """The names at the top of the workspace, as a sign that the same downloads will serve."""
    image: str = ""
    layout: str = ""
    content: str = ""

    @classmethod
    def from_labels(cls, labels: Mapping[str, str]) -> Self:
        return cls(*(labels.get(f"workcell.{field.name}", "") for field in fields(cls)))

    @property
    def labels(self) -> dict[str, str]:
        return MARK | {f"workcell.{name}": value for name, value in asdict(self).items()}

    @property
    def recipe(self) -> tuple[str, str, str]:
        """All that decides the setup's result, but for the files."""
        return self.scope, self.commands, self.image


@dataclass(frozen=True)
class KeyMaker:
    _request: pb.RunTaskRequest
    _digest: Digest

    async def for_downloads(self, fresh: Chosen, *, with_secrets: bool) -> Keys:
        listing = await fresh.sandbox.read_snapshot(fresh.base, ".")
        return await offload(self._without_survey, fresh, listing.data, with_secrets)

    async def for_result(self, fresh: Chosen, *, with_secrets: bool) -> tuple[Keys, str]:
        """Also gives the survey's own digest of the content. The setup must not have run yet."""
        found = await call(fresh.sandbox, "survey", inventory.survey)
        keys = replace(
            await self.for_downloads(fresh, with_secrets=with_secrets),
            image=self._key((await fresh.sandbox.describe()).image_id),
            layout=self._key(found["layout"]),
            content=self._key(found["content"]),
        )
        return keys, found["content"]

    def _without_survey(self, fresh: Chosen, listing: bytes, with_secrets: bool) -> Keys:
        request = self._request
        spec = MessageToDict(request.sandbox, preserving_proto_field_name=True)
        setup_secrets = dict(request.setup_secrets) if with_secrets else {}
        scope = [
            {name: value for name, value in spec.items() if name not in _WITHOUT_EFFECT},
            sorted(request.setup_allowed_hosts),
            [MessageToDict(each) for each in request.credentials],
            setup_secrets,
            # A continuation lists its parent's setup_secrets among its own secrets.
            sorted({*request.secrets} - {*request.setup_secrets.values()}),
        ]
        top = sorted({path.partition(b"/")[0].hex() for path in listing.split(b"\0")})
        return Keys(self._key(scope), self._key(fresh.setup.commands), self._key(top))

    def _key(self, value: object) -> str:
        return self._digest(json.dumps([FORMAT, value], sort_keys=True).encode())[:16].hex()
