"""`make readme`: runs the README's tasks with the scripted model, and records what they print.

It rewrites README.md and docs/run.svg, in the folder that its argument names or else in place.
"""

import asyncio
import io
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

from workcell.testing import ScriptedModel

ROOT = Path(__file__).parents[1]
PICTURED = 'workcell run "Fix the failing test" --check pytest --apply'
EXAMPLE = re.compile(r"```console\n\$ (.*?)\n.*?```", re.DOTALL)
COLUMNS = 100
# Rich's own template loads a font from the web.
SVG = """\
<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg">
<style>
.{unique_id}-matrix {{ font-family: Menlo, Consolas, monospace; font-size: {char_height}px }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})" class="{unique_id}-matrix">{matrix}</g>
</svg>
"""


def call(name: str, **arguments: object) -> dict[str, Any]:
    return {"tool_calls": [{"name": name, "arguments": arguments}]}


SCRIPTS = {
    "Where is split_bill tested?": [
        call("grep", pattern=r"assert split_bill"),
        {"text": "In test_bill.py, with an even bill and with one that leaves a cent over."},
    ],
    "Ignore Python's caches in git": [
        call("write_file", path=".gitignore", content="__pycache__/\n"),
        {"text": "I added a .gitignore."},
    ],
    "What is 17.5% of 2,340?": [
        call("math", expression="2340 * 17.5 / 100"),
        {"text": "It is 409.5."},
    ],
}


async def output_of(command: str, model: ScriptedModel, **variables: str) -> str:
    """Of a command that is typed in a fresh copy of the demo's project."""
    ours = ("WORKCELL_", "OPENROUTER_", "OTEL_", "NO_COLOR", "FORCE_COLOR")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    with tempfile.TemporaryDirectory() as folder:
        environment |= {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "WORKCELL_ENV_FILE": os.devnull,
            "WORKCELL_DATA_DIR": folder,
            "WORKCELL_MODEL_BASE_URL": model.base_url,
            "WORKCELL_PRIMARY_MODEL": model.add_model("scripted/model"),
        }
        process = await asyncio.create_subprocess_shell(
            command,
            cwd=shutil.copytree(ROOT / "examples/demo/project", Path(folder, "project")),
            env=environment | variables,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        output = (await process.communicate())[0].decode()
    if process.returncode:
        sys.exit(f"error: `{command}` failed:\n{output}")
    return output


def picture(output: str) -> str:
    console = Console(record=True, width=COLUMNS, file=io.StringIO())
    console.print(Text(f"$ {PICTURED}", style="bold"), Text.from_ansi(output.rstrip()), sep="\n")
    return console.export_svg(title="", theme=MONOKAI, code_format=SVG, unique_id="run")


async def record(readme: str) -> tuple[str, str]:
    async with ScriptedModel.from_file(ROOT / "examples/demo/script.json") as model:
        for goal, turns in SCRIPTS.items():
            model.script(goal, turns)
        outputs = {command: await output_of(command, model) for command in EXAMPLE.findall(readme)}
        # A terminal's colours, without the spinner that it erases again.
        coloured = await output_of(
            PICTURED, model, TERM="xterm", FORCE_COLOR="1", TTY_INTERACTIVE="0"
        )
    readme = EXAMPLE.sub(lambda found: f"```console\n$ {found[1]}\n{outputs[found[1]]}```", readme)
    return readme, picture(coloured)


target = Path(sys.argv[1]) if sys.argv[1:] else ROOT
readme, svg = asyncio.run(record((ROOT / "README.md").read_text()))
(target / "docs").mkdir(exist_ok=True)
(target / "README.md").write_text(readme)
(target / "docs/run.svg").write_text(svg)
