"""Says why a pod did not start, in the service's own reasons."""

from sandbox_service.drivers.kubernetes.api import Json
from sandbox_service.drivers.kubernetes.pod import GUEST, SEED, TOOLBOX, Pod
from sandbox_service.guest.pod.seed import BAD_WORKDIR_CODE
from workcell.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    ResourceExhaustedError,
    WorkcellError,
)

_NO_IMAGE = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
QUOTED_CHARS = 400


def check(pod: Pod, *, has_gone: bool) -> None:
    """Raises if the pod will never start."""
    for name, status in pod.statuses.items():
        waiting, ended = pod.state(name, "waiting"), pod.state(name, "terminated")
        if waiting.get("reason") in _NO_IMAGE:
            cause = _quoted(waiting.get("message", ""))
            if name in (SEED, GUEST):
                raise unknown_image(status["image"], cause)
            raise _bad_toolbox(status["image"], cause)
        if ended.get("exitCode") and not pod.message:
            lines = ended.get("message", "").strip().splitlines() or [ended.get("reason", "")]
            if name == TOOLBOX:
                raise _bad_toolbox(status["image"], _quoted(lines[-1]))
            if name == SEED and ended["exitCode"] == BAD_WORKDIR_CODE:
                message = f"The workdir can't be used in {status['image']}: {_quoted(lines[-1])}."
                raise InvalidArgumentError("BAD_WORKDIR", message)
            raise failed(f"its container `{name}` ended: {_quoted(lines[-1])}")
    if has_gone or pod.is_ending:
        raise failed(_quoted(pod.message) or "it was deleted")


def check_event(event: Json) -> None:
    """Raises if a warning about a Job or its pod is final."""
    cause = _quoted(event.get("message", ""))
    if event.get("reason") == "FailedCreate" and "exceeded quota" in cause:
        raise _cluster_full(cause)
    is_unknown_handler = event.get("reason") == "FailedCreatePodSandBox" and "no runtime" in cause
    if event.get("reason") == "FailedCreate" or is_unknown_handler:
        message = f"Kubernetes won't run the sandbox's pod: {cause}."
        raise FailedPreconditionError("CLUSTER_REFUSED", message)


def too_slow(pod: Pod | None, warning: str, seconds: float) -> WorkcellError:
    if pod and pod.why_unscheduled:
        return _cluster_full(_quoted(pod.why_unscheduled))
    cause = f"it took over {seconds:g} s, which is WORKCELL_KUBERNETES_START_TIMEOUT_SECONDS"
    return failed(f"{cause} ({_quoted(warning)})" if warning else cause)


def failed(cause: str) -> WorkcellError:
    return FailedPreconditionError("SANDBOX_FAILED", f"A pod did not start: {cause}. Try again.")


def unknown_image(name: str, cause: str) -> WorkcellError:
    return InvalidArgumentError(
        "IMAGE_NOT_FOUND",
        f"Can't get the image {name}: {cause}. Check the name, and that the cluster's nodes can "
        "pull it, with WORKCELL_KUBERNETES_PULL_SECRETS if it is private.",
    )


def _bad_toolbox(name: str, cause: str) -> WorkcellError:
    return FailedPreconditionError(
        "TOOLBOX_UNUSABLE",
        f"Can't take the sandbox's tools from the image {name}: {cause}. Set "
        "WORKCELL_TOOLBOX_IMAGE to one with Python 3.11 or newer, git and ripgrep.",
    )


def _cluster_full(cause: str) -> WorkcellError:
    message = f"The cluster has no room for the sandbox: {cause}. Try again, or lower its limits."
    return ResourceExhaustedError("CLUSTER_FULL", message)


def _quoted(text: str) -> str:
    """An image may have written it, so it is one line with nothing that a terminal would act on."""
    shown = "".join(c if c.isprintable() else " " for c in text[:QUOTED_CHARS])
    return " ".join(shown.split()).rstrip(".")
