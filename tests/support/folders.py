"""Folders and repositories, as users have them."""

import os
import subprocess

IDENTITY = ("-c", "user.name=test", "-c", "user.email=test@example.com")


def write(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def git(folder, *arguments):
    command = ["git", "-C", folder, *IDENTITY, "-c", "protocol.file.allow=always", *arguments]
    environment = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull}
    return subprocess.run(command, check=True, capture_output=True, env=environment).stdout


def repository(folder, files):
    git(write(folder, files), "init", "--quiet")
    git(folder, "add", "--all", "--force")
    git(folder, "commit", "--quiet", "--message", "Start")
    return folder


def commit(folder, message, files):
    """Commits these files, and what is staged."""
    git(write(folder, files), "add", "--force", "--", *files)
    git(folder, "commit", "--quiet", "--message", message)
    return git(folder, "rev-parse", "HEAD").decode().strip()


def contents(folder):
    """Every name under a folder, but git's own, with its mode and bytes."""
    return {
        str(path.relative_to(folder)): (
            path.lstat().st_mode,
            os.readlink(path) if path.is_symlink() else path.is_file() and path.read_bytes(),
        )
        for path in folder.rglob("*")
        if ".git" not in path.relative_to(folder).parts
    }
