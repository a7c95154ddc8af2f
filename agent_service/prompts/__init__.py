"""System prompts, from template files that an operator can override or add to."""

import asyncio
from collections.abc import Mapping
from pathlib import Path

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from workcell.errors import ConfigurationError, InvalidArgumentError

SUFFIX = ".md"
BUILT_IN = "builtin"
MAX_PROMPT_CHARACTERS = 1_000_000


class Prompts:
    def __init__(self, override_dir: Path | None) -> None:
        built_in = jinja2.FileSystemLoader(Path(__file__).parent)
        own = self._own = jinja2.FileSystemLoader(override_dir or [], encoding="utf-8-sig")
        self._built_in_files = built_in.list_templates()
        self._environment = ImmutableSandboxedEnvironment(
            # Under its prefix, a built-in template can be extended by the one that overrides it.
            loader=jinja2.ChoiceLoader([jinja2.PrefixLoader({BUILT_IN: built_in}), own, built_in]),
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
        )
        self._own_files = own.list_templates()
        self._environment.globals.clear()  # or a missing `namespace` would be Jinja's own
        if override_dir and not override_dir.is_dir():
            raise ConfigurationError(f"WORKCELL_PROMPTS_DIR is {override_dir}: no such folder.")
        for name in self._names():
            try:
                self._environment.get_template(name + SUFFIX)
            except (jinja2.TemplateError, OSError, UnicodeDecodeError) as error:
                raise ConfigurationError(_broken(name, error)) from None

    async def render(self, name: str, variables: Mapping[str, str]) -> str:
        return await asyncio.to_thread(self._render, name or "default", variables)

    def _names(self) -> list[str]:
        offered = sorted({*self._own_files, *self._built_in_files})
        files = (file for file in offered if not file.startswith("."))
        return [file.removesuffix(SUFFIX) for file in files if file.endswith(SUFFIX)]

    def _render(self, name: str, variables: Mapping[str, str]) -> str:
        # Jinja notices an edit, but not a new file that overrides one which it has cached.
        if (files := self._own.list_templates()) != self._own_files and self._environment.cache:
            self._environment.cache.clear()
        self._own_files = files
        if name not in (names := self._names()):
            raise InvalidArgumentError(
                "UNKNOWN_TEMPLATE",
                f"There is no template {name[:100]!r}. Use one of: {', '.join(names)}.",
            )
        try:
            prompt = self._environment.get_template(name + SUFFIX).render(variables).strip()
        except jinja2.UndefinedError as error:
            raise InvalidArgumentError(
                "MISSING_VARIABLE", f"In the template {name!r}, {error}. Add it to `variables`."
            ) from None
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidArgumentError("BROKEN_TEMPLATE", _broken(name, error)) from None
        if len(prompt) > MAX_PROMPT_CHARACTERS:
            raise InvalidArgumentError(
                "PROMPT_TOO_LARGE",
                f"The prompt passes {MAX_PROMPT_CHARACTERS} characters. Shorten the variables.",
            )
        return prompt


def _broken(name: str, error: Exception) -> str:
    line = f" at line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
    cause = getattr(error, "message", None) or error
    return f"The template {name}{SUFFIX} fails{line} with {type(error).__name__}: {cause}"
