"""Programs that the clients' tests run."""

from tests.support import command
from tests.support.services import ROOT, TOKEN, clean_environment

SDK = ROOT / "clients/typescript"
PROGRAM_SECONDS = 280


async def succeed(*words, cwd, seconds=PROGRAM_SECONDS, **variables):
    environment = clean_environment(WORKCELL_TOKEN=TOKEN, **variables)
    ended = await command.run(*words, cwd=cwd, env=environment, seconds=seconds)
    assert ended.code == 0, ended.out + ended.err
    return ended.out
