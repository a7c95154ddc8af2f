"""The browser's reading of a folder's ignore rules and index agrees with git's own."""

import random

import pytest

from tests.support import folders

pytestmark = pytest.mark.slow

PIECES = ["a", "b", "a", "b", "é", "/", "/", "*", "*", "?", "[a-b]", "[!a]", "\\a", ".", " "]
STARTS = ["", "", "", "!", "/", "**/", "a/**/", "#"]
PATHS = ["aa", "a.b", "é", "a/a", "a/ab", "a/b/a", "a/b/é.a", "b/a/b", "b/b", "b/a b"]
SORT = """async (entries) => {
  const { sortFolder } = await import("/console/static/task/folder.js");
  const files = entries.map(([path, bytes]) => Object.defineProperty(
    new File([new Uint8Array(bytes)], ""), "webkitRelativePath", { value: `top/${path}` }));
  const { sent, untracked } = await sortFolder(files, "");
  return [sent, untracked].map((members) => members.map(({ path }) => path));
}"""


def rules(chance):
    def line():
        return chance.choice(STARTS) + "".join(chance.choices(PIECES, k=chance.randint(1, 3)))

    return "".join(line() + chance.choice(["\n", "\r\n", "/\n", "/**\n"]) for _ in range(4))


def listed(folder, *options):
    return set(folders.git(folder, "ls-files", "-z", *options).decode().split("\0")[:-1])


@pytest.mark.parametrize("index_version", ["2", "4"])
async def test_the_same_files_are_chosen(page, tmp_path, index_version):
    chance = random.Random(index_version)
    folders.repository(tmp_path, dict.fromkeys(["a/tracked", "a/tracked é"], ""))
    folders.git(tmp_path, "update-index", "--index-version", index_version)
    folders.write(tmp_path, dict.fromkeys(PATHS, ""))
    for _ in range(40):
        lists = {
            name: rules(chance) for name in (".gitignore", "a/.gitignore", ".git/info/exclude")
        }
        folders.write(tmp_path, lists)
        paths = [*PATHS, *lists, *listed(tmp_path), ".git/HEAD", ".git/index"]

        entries = [(path, list((tmp_path / path).read_bytes())) for path in paths]
        sent, untracked = await page.evaluate(SORT, entries)

        assert set(sent) == listed(tmp_path)
        assert set(untracked) == listed(tmp_path, "--others", "--exclude-standard"), lists
