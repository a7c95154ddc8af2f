import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox_service.guest.accounts import Account, find_account

PASSWD = (
    "root:x:0:0::/root:/bin/sh\r\n\n# a comment\ndev:x:1500:20::/home/dev:/bin/sh\nbad:x:1:y::/:"
)
GROUP = "staff:x:50:ann,dev\r\nother:x:51:devil\n"
DEV = Account("dev", 1500, 20, "/home/dev", (50,))


@pytest.mark.parametrize(
    ("user", "account"),
    [
        ("dev", DEV),
        ("1500", DEV),
        ("dev:other", DEV._replace(gid=51, groups=())),
        ("7", Account("", 7, 0, "/")),
        ("7:8", Account("", 7, 8, "/")),
        *((user, None) for user in ("ann", "bad", "dev:none", "-1", "4294967295", "٣", ":50")),
    ],
)
def test_a_user_is_found_as_docker_finds_it(user, account):
    assert find_account(user, PASSWD, GROUP) == account


fields = st.sampled_from(["", "a", "0", "7", "-1", "9" * 12, "²", "a,a"])
files = st.lists(st.lists(fields, max_size=8).map(":".join)).map("\n".join)


@given(st.lists(fields, max_size=3).map(":".join), files, files)
def test_any_files_give_ids_that_the_kernel_takes(user, passwd, group):
    if account := find_account(user, passwd, group):
        assert all(0 <= each < 1 << 31 for each in (account.uid, account.gid, *account.groups))
