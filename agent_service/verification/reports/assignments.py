"""The one change to a check's text: `PYTHONPATH=src pytest` would drop the probe from the path."""

import re

# Quoted text and comments match too, so that nothing inside them is taken for an assignment.
_TOKEN = re.compile(
    r"""
      (?P<assignment>
        (?:^|[;&|(\n]) [\ \t]* (?:(?:export|env|then|do|else)\ +)? (?:\w+=[^\s'"\\;&|()]*\ +)*?
        PYTHONPATH=(?=["']?[\w./]|"?\$\{?PWD|"?\$\(pwd)
      )
    | \\. | '[^']*' | "(?:\\.|[^"\\])*" | (?<!\S)\#[^\n]* | <<.*
    """,
    re.VERBOSE | re.DOTALL,
)


def keep_python_probe(command: str, folder: str) -> str:
    return _TOKEN.sub(lambda m: f"{m[0]}{folder}:" if m["assignment"] else m[0], command)
