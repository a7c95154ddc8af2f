"""Where Podman's version of the Docker API needs more than the same request."""

from typing import Any

from docker.types import Mount

# The derived image has these links.
LINKS = {"/tmp": "/.workcell-tmp", "/var/tmp": "/.workcell-var-tmp", "/run": "/.workcell-run"}


def is_podman(info: dict[str, Any]) -> bool:
    return "BuildahVersion" in info


def controllers(api: Any) -> list[str]:
    """The cgroup controllers that it may use, which only its own API gets right. It blocks."""
    reply = api.get(f"{api.base_url}/v4.0.0/libpod/info", timeout=api.timeout)
    reply.raise_for_status()
    return reply.json()["host"]["cgroupControllers"] or []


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
