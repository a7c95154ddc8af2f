"""Which of an image's files a sandbox may be given, when they belong to another user."""

import posixpath
import re
import tarfile

# Dockerfiles write these with the default mode, and rely on the mode of the home to hide them.
_CREDENTIALS = re.compile(
    r"\.(aws|azure|docker|gnupg|kube|pip|ssh|terraform\.d)"
    r"|\.(bash_history|condarc|env|git-credentials|gitconfig|my\.cnf|netrc|npmrc|pgpass|pypirc"
    r"|terraformrc|vault-token|yarnrc|yarnrc\.yml)"
    r"|\.config/(gcloud|gh|git|pip|pnpm/rc|pypoetry/auth\.toml|uv/uv\.toml)"
    r"|\.(config/)?composer/auth\.json|\.(cache/)?huggingface/(token|stored_tokens)"
    r"|\.(cargo|gem)/credentials(\.toml)?|\.bundle/config|\.nuget/NuGet"
    r"|\.m2/settings(-security)?\.xml|\.gradle/gradle\.properties"
)


def is_credential(path_in_home: str) -> bool:
    """Whether it is, or is inside, a place where a well-known program keeps passwords."""
    parts = path_in_home.split("/")
    return any(_CREDENTIALS.fullmatch("/".join(parts[:count])) for count in (1, 2, 3))


def is_open(member: tarfile.TarInfo) -> bool:
    """Whether its own mode lets everyone read it."""
    needed = 0o005 if member.isdir() else 0o004
    return member.mode & needed == needed


def readable(members: list[tarfile.TarInfo], uid: int) -> list[tarfile.TarInfo]:
    """Those that this user could reach from the first. A folder comes before what is in it."""
    kept, closed = [], set()
    for member in members:
        if (is_open(member) or member.uid == uid) and posixpath.dirname(member.name) not in closed:
            kept.append(member)
        else:
            closed.add(member.name)
    return kept
