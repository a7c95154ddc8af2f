"""Chooses how far back history goes. It is cut, and never rewritten, so commits keep their ids."""

from collections.abc import Iterator
from pathlib import Path

from workcell._common.history.git import Git
from workcell._common.history.leaks import GitObject, Leaks

MAX_COMMITS = 1000
# Uncompressed, of all that the current commit does not have. It bounds the search for leaks too.
MAX_OLDER_BYTES = 64 * 1024 * 1024
MAX_TAGS = 2000
# Git lists commits by date, so the nearest ones are looked for among this many times as many.
_SEARCH_FACTOR = 20


def cut_history(git: Git, shallow: Path, head: str, leaks: Leaks, max_commits: int) -> set[str]:
    """Rewrites the repository's `shallow` file, and gives the commits that are left."""
    graph = git.lines("rev-list", "--parents", f"--max-count={max_commits * _SEARCH_FACTOR}", head)
    parents = {commit: rest for commit, *rest in map(str.split, graph)}
    nearest = _breadth_first(head, parents)[:max_commits]
    kept = {head, *_older_commits(git, nearest, leaks)}

    ends = set(shallow.read_text().split() if shallow.exists() else ())
    ends |= {commit for commit in kept if not kept.issuperset(parents[commit])}
    _write_ends(shallow, ends)
    reachable = set(git.lines("rev-list", head))  # a merge loses both parents, or neither
    _write_ends(shallow, ends & reachable)
    return reachable


def tags_on(commits: set[str], source: Git, git: Git, leaks: Leaks) -> dict[str, str]:
    """Object ids by ref."""
    listed = source.lines("for-each-ref", "--format=%(refname) %(objectname)", "refs/tags")
    tags = {ref: tag for ref, _, tag in (line.partition(" ") for line in listed)}
    peeled = git.lines(
        "cat-file", "--batch-check=%(objectname)", given=(f"{tag}^{{}}" for tag in tags.values())
    )
    ours = [ref for ref, commit in zip(tags, peeled, strict=True) if commit in commits][-MAX_TAGS:]
    leaking = leaks.among(git, [GitObject(tags[ref]) for ref in ours])
    return {ref: tags[ref] for ref in ours if GitObject(tags[ref]) not in leaking}


def _breadth_first(head: str, parents: dict[str, list[str]]) -> list[str]:
    """By date, one old parent would end the history at a merge that is only minutes old."""
    order, seen = [head], {head}
    for commit in order:
        order += (new := [p for p in parents[commit] if p in parents and p not in seen])
        seen.update(new)
    return order


def _older_commits(git: Git, nearest: list[str], leaks: Leaks) -> Iterator[str]:
    """Those after the first, up to one that is incomplete, does not fit, or would leak."""
    added = list(_added_objects(git, nearest).items())[1:]
    ids = [each.id for _, objects in added for each in objects]
    facts = git.lines("cat-file", "--batch-check=%(objecttype) %(objectsize)", given=ids)
    kinds_and_sizes = dict(zip(ids, map(str.split, facts), strict=True))

    fitting, room = {}, MAX_OLDER_BYTES
    for commit, objects in added:
        if (room := room - sum(int(kinds_and_sizes[each.id][1]) for each in objects)) < 0:
            break
        fitting[commit] = [each for each in objects if kinds_and_sizes[each.id][0] != "tree"]
    leaking = leaks.among(git, [each for objects in fitting.values() for each in objects])
    for commit, objects in fitting.items():
        if not leaking.isdisjoint(objects):
            return
        yield commit


def _added_objects(git: Git, commits: list[str]) -> dict[str, list[GitObject]]:
    """For each commit, itself and what no commit before it in the list has."""
    options = ("--objects", "--in-commit-order", "--no-walk=unsorted", "--missing=print")
    while len(commits) > 1:
        lines = git.lines("rev-list", *options, "--stdin", given=commits)
        if lines[-1].startswith("?"):  # a partial clone, and git does not say which commit it is
            commits = commits[: len(commits) // 2]
            continue
        added: dict[str, list[GitObject]] = {}
        for line in lines:
            object_id, has_path, path = line.partition(" ")
            if not has_path:
                objects = added[object_id] = []
            objects.append(GitObject(object_id, path))
        return added
    return {}


def _write_ends(shallow: Path, commits: set[str]) -> None:
    if commits:
        shallow.write_text("".join(f"{commit}\n" for commit in sorted(commits)))
    else:  # even an empty file makes a repository shallow
        shallow.unlink(missing_ok=True)
