"""Where Podman's version of the Docker API needs more than the same request."""

import json
from pathlib import PurePosixPath
from typing import Any

from docker.errors import APIError
from docker.types import Mount
from docker.utils import convert_filters

# The derived image has these links.
LINKS = {"/tmp": "/.workcell-tmp", "/var/tmp": "/.workcell-var-tmp", "/run": "/.workcell-run"}


def is_podman(info: dict[str, Any]) -> bool:
    return "BuildahVersion" in info


def means_not_found(error: APIError) -> bool:
    """It answers with status 500 if the thing is removed in the middle of the call."""
    return str(error.explanation).endswith((": no such container", ": no such volume"))


def controllers(api: Any) -> list[str]:
    """The cgroup controllers that it may use, which only its own API gets right. It blocks."""
    return json.loads(_get(api, "v4.0.0/libpod/info"))["host"]["cgroupControllers"] or []


def runtime_of(api: Any, container: str) -> str:
    """A container keeps the default that it was made with, and only this API says so. It blocks."""
    found = json.loads(_get(api, f"v4.0.0/libpod/containers/{container}/json"))
    return PurePosixPath(found["OCIRuntime"]).name


def past_events(api: Any, filters: dict[str, Any]) -> list[dict[str, Any]]:
    """With Docker's `until`, it would hang up before it had sent them all. It blocks."""
    query = {"since": "1", "stream": "false", "filters": convert_filters(filters)}
    lines = _get(api, f"v{api.api_version}/events", **query).splitlines()
    return [json.loads(line) for line in lines]


def adapt_mounts(api: Any, host_config: dict[str, Any]) -> dict[str, Any]:
    """Makes the volumes, and gives a configuration that has Docker's effect. It blocks.

    Podman ignores a mount's labels. It also covers three folders of a read-only container with
    tmpfs, which counts as memory and is lost at a stop, even where a volume was asked for. Only a
    bind mount keeps it from that, so such a volume's own folder is bound there. The volume is also
    mounted through a link, for Podman to fill it from the image and to know that it is in use.
    """
    mounts, bound = [], {}
    for mount in host_config.get("Mounts", []):
        name, folder = mount["Source"], mount["Target"]
        if name and (labels := mount.get("VolumeOptions", {}).get("Labels")):
            api.create_volume(name, labels=labels)
        if name and folder in LINKS and host_config.get("ReadonlyRootfs"):
            bound[folder] = api.inspect_volume(name)["Mountpoint"]
            mounts.append(Mount(LINKS[folder], name))
        else:
            mounts.append(mount)
    if not bound:
        return host_config
    bound.setdefault("/var/tmp", bound["/tmp"])
    mounts += [Mount(folder, path, "bind") for folder, path in bound.items()]
    return host_config | {"Mounts": mounts, "Tmpfs": {} if "/run" in bound else {"/run": "ro"}}


def _get(api: Any, path: str, **query: str) -> bytes:
    reply = api.get(f"{api.base_url}/{path}", params=query, timeout=api.timeout)
    api._raise_for_status(reply)  # As docker-py's own errors.
    return bytes(reply.content)
