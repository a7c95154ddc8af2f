"""Which of the optional libraries are installed."""

from importlib.util import find_spec

from workcell.errors import ConfigurationError

_MODULES = {"http": ("fastapi", "uvicorn", "websockets"), "mcp": ("mcp",), "a2a": ("a2a",)}


def has_extra(extra: str) -> bool:
    return all(map(find_spec, _MODULES[extra]))


def install_hint(extra: str) -> str:
    return f'In Workcell\'s checkout, run: pip install ".[{extra}]"'


def require_extra(extra: str, user: str) -> None:
    if not has_extra(extra):
        raise ConfigurationError(f"{user} needs the `{extra}` extra. {install_hint(extra)}")
