import pytest

from agent_service.prompts import Prompts
from workcell.errors import ConfigurationError, InvalidArgumentError


def prompts(folder, **files):
    for name, text in files.items():
        (folder / f"{name}.md").write_bytes(text.encode())
    return Prompts(folder)


async def test_an_operator_extends_the_default(tmp_path):
    default = await Prompts(None).render("", {})
    own = '\ufeff{% extends "builtin/default.md" %}\r\n{% block extra %}Use tabs.{% endblock %}\r\n'
    review = '{% extends "default.md" %}{% block role %}Review {{ area }}.{% endblock %}'
    loaded = prompts(tmp_path, default=own, review=review)
    assert await loaded.render("default", {}) == f"{default}\nUse tabs."
    text = await loaded.render("review", {"area": "SQL"})
    assert text.startswith("Review SQL.") and text.endswith("Use tabs.")


async def test_an_override_applies_with_no_restart(tmp_path):
    loaded = Prompts(tmp_path)
    (tmp_path / "default.md").write_text("Mine.")
    assert await loaded.render("", {}) == "Mine."


async def test_variables_stay_text(tmp_path):
    value = "{{ 7 * 7 }} {% include 'default.md' %} <b>&"
    assert await prompts(tmp_path, echo="{{ value }}").render("echo", {"value": value}) == value


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("greet", "'who' is undefined"),
        ("range", "'range' is undefined"),
        ("nope", "no template 'nope'.*default, escape, greet"),
        ("../greet", "no template"),
        ("escape", "SecurityError"),
    ],
)
async def test_errors_name_their_cause(tmp_path, name, cause):
    loaded = prompts(tmp_path, greet="{{ who }}", range="{{ range }}", escape="{{ ''.__class__ }}")
    with pytest.raises(InvalidArgumentError, match=cause):
        await loaded.render(name, {})


def test_a_broken_template_stops_the_start(tmp_path):
    with pytest.raises(ConfigurationError, match=r"bad\.md fails at line 2"):
        prompts(tmp_path, bad="fine\n{% if %}")
    with pytest.raises(ConfigurationError, match="no such folder"):
        Prompts(tmp_path / "missing")
