"""`make demo`: repairs the project beside this file, with the scripted model if there is no key."""

import asyncio
import os
import shlex
import sys
from pathlib import Path

from workcell.settings import read_environment
from workcell.testing import ScriptedModel

HERE = Path(__file__).parent
COMMAND = ["run", "Fix the failing test", "-C", os.path.relpath(HERE / "project")]
COMMAND += ["--check", "pytest"]


async def workcell(environment: dict[str, str]) -> int:
    print(f"$ workcell {shlex.join(COMMAND)}", flush=True)
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "workcell_cli", *COMMAND, env=environment
    )
    return await process.wait()


async def main() -> int:
    settings = read_environment()
    if settings.get("OPENROUTER_API_KEY") or settings.get("OPENROUTER_API_KEY_FILE"):
        return await workcell(settings)
    print(
        "OPENROUTER_API_KEY is not set, so a scripted model replays fixed turns, at a made-up cost."
        "\nThe services, the container, the tools and the check are real.\n"
    )
    settings = {name: value for name, value in settings.items() if not is_for_a_model(name)}
    async with ScriptedModel.from_file(HERE / "script.json") as model:
        return await workcell(
            settings | {"WORKCELL_ENV_FILE": os.devnull, "WORKCELL_MODEL_BASE_URL": model.base_url}
        )


def is_for_a_model(name: str) -> bool:
    return name.startswith(("WORKCELL_MODEL_", "WORKCELL_PRIMARY_", "WORKCELL_FALLBACK_"))


try:
    sys.exit(asyncio.run(main()))
except KeyboardInterrupt:
    sys.exit(130)
