"""What the API server has last said of a pod."""

from dataclasses import dataclass
from datetime import UTC, datetime

from sandbox_service.drivers.kubernetes.api import Json

# Later releases find their pods by these, so each keeps its name and meaning.
INSTANCE_LABEL = "workcell.dev/instance"
SANDBOX_LABEL = "workcell.dev/sandbox"
JOB_LABEL = "workcell.dev/job"
ROLE_LABEL = "workcell.dev/role"  # What the operator's NetworkPolicy selects.
DATA_DIR_ANNOTATION = "workcell.dev/data-dir"  # Tells an operator whose it is.
KEY_ANNOTATION = "workcell.dev/relay-key"
TOOLBOX, SEED, KEEPER, GUEST = "toolbox", "seed", "keeper", "guest"


@dataclass(frozen=True)
class Pod:
    manifest: Json

    @property
    def name(self) -> str:
        return str(self.manifest["metadata"]["name"])

    @property
    def job(self) -> str:
        return self._label(JOB_LABEL)

    @property
    def sandbox_id(self) -> str:
        """Empty for a pod that is the driver's own."""
        return self._label(SANDBOX_LABEL)

    @property
    def key(self) -> str:
        return str(self.manifest["metadata"]["annotations"][KEY_ANNOTATION])

    @property
    def runtime_class(self) -> str:
        return str(self.manifest["spec"].get("runtimeClassName", ""))

    @property
    def node(self) -> str:
        return str(self.manifest["spec"]["nodeName"])

    @property
    def addresses(self) -> list[str]:
        return [each["ip"] for each in self._status.get("podIPs", [])]

    @property
    def is_removed(self) -> bool:
        """Deleted with no grace. It is listed until the Job's controller has taken note."""
        return bool(self.manifest["metadata"].get("deletionGracePeriodSeconds") == 0)

    @property
    def is_ending(self) -> bool:
        has_finished = self._status.get("phase") in ("Succeeded", "Failed")
        return has_finished or "deletionTimestamp" in self.manifest["metadata"]

    @property
    def is_overdue(self) -> bool:
        """Its grace has passed. On a node that has died, it goes on being listed as running."""
        due = self.manifest["metadata"].get("deletionTimestamp")
        return bool(due and datetime.fromisoformat(due) < datetime.now(UTC))

    @property
    def message(self) -> str:
        """Why the node has rejected or evicted it."""
        return str(self._status.get("message", ""))

    @property
    def why_unscheduled(self) -> str:
        conditions = self._status.get("conditions", [])
        return "".join(
            c.get("message", "") for c in conditions if c.get("reason") == "Unschedulable"
        )

    @property
    def statuses(self) -> dict[str, Json]:
        """By container, in the order in which they start."""
        kinds = ("initContainerStatuses", "containerStatuses")
        return {each["name"]: each for kind in kinds for each in self._status.get(kind, [])}

    def state(self, container: str, kind: str) -> Json:
        """Its `running`, `waiting` or `terminated`. Empty if it is in another."""
        found: Json = self.statuses.get(container, {}).get("state", {}).get(kind, {})
        return found

    def runs(self, container: str) -> bool:
        has_finished = self._status.get("phase") in ("Succeeded", "Failed")
        return bool(self.state(container, "running")) and not has_finished

    def image_id(self, container: str) -> str:
        return str(self.statuses[container]["imageID"]).removeprefix("docker-pullable://")

    @property
    def _status(self) -> Json:
        found: Json = self.manifest.get("status", {})
        return found

    def _label(self, name: str) -> str:
        return str(self.manifest["metadata"]["labels"].get(name, ""))
