"""Which of the optional libraries are installed."""

from importlib.util import find_spec

from workcell.errors import ConfigurationError

# Any other extra is one module of its own name.
_MODULES = {"http": "fastapi uvicorn websockets", "web": "trafilatura", "embeddings": "fastembed"}


def has_extra(extra: str) -> bool:
    return all(map(find_spec, _MODULES.get(extra, extra).split()))


def install_hint(extra: str) -> str:
    return f'In Workcell\'s checkout, run: pip install ".[{extra}]"'


def require_extra(extra: str, user: str) -> None:
    if not has_extra(extra):
        raise ConfigurationError(f"{user} needs the `{extra}` extra. {install_hint(extra)}")
