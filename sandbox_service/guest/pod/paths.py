"""The pod's one volume, as the containers beside the guest see it."""

VOLUME = "/.workcell/volume"
# It has each writable folder at the path that the folder has in the sandbox.
TREE = f"{VOLUME}/tree"
# Read-only stand-ins for some of the image's own files, also by their paths.
OVERRIDES = f"{VOLUME}/overrides"
RESTORED_MARK = f"{VOLUME}/restored"
ENDED_MARK = f"{VOLUME}/ended"
