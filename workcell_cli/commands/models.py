"""`workcell models`."""

import argparse
from datetime import UTC

from workcell._client.client import Client
from workcell._common.channels import DEFAULT_AGENT_ADDRESS
from workcell.agent import v1 as pb
from workcell_cli.arguments import Parser
from workcell_cli.display import to_json
from workcell_cli.signals import Stop, run_command
from workcell_cli.terminal import literal, notify

USAGE = """\
workcell models list [QUERY]
       workcell models set [--primary NAME] [--fallback NAME]
       workcell models reset"""
DESCRIPTION = """\
Lists a running server's models, with their prices in USD for a million tokens.
With the operator's token, `set` changes the default models of every task, and
`reset` goes back to those in the server's settings."""
HEADINGS = ("MODEL", "DEFAULT", "USD IN", "USD OUT", "WINDOW", "BREAKER")


def main(argv: list[str]) -> int:
    parser = Parser("models", DESCRIPTION, usage=USAGE)
    add = parser.add_argument
    add("action", choices=("list", "set", "reset"), help=argparse.SUPPRESS)
    add("query", nargs="?", default="", help=argparse.SUPPRESS)
    add("--primary", metavar="NAME", help="the model to ask first")
    add("--fallback", metavar="NAME", help="the one to ask when that fails; '' for none")
    add("--json", action="store_true", help="print protobuf's JSON form, one message a line")
    parser.add_server("the agent service (%(default)s)", DEFAULT_AGENT_ADDRESS)
    options = parser.parse_intermixed_args(argv)
    names_a_model = options.primary is not None or options.fallback is not None
    if options.primary == "":
        parser.error("--primary needs a model's name")
    if (options.action == "set") != names_a_model:
        parser.error("`set` needs --primary or --fallback, and nothing else takes them")
    if options.query and options.action != "list":
        parser.error(f"`{options.action}` takes no query")

    async def act(_: Stop) -> int:
        async with Client(options.server, plaintext=options.plaintext) as client:
            await (_list if options.action == "list" else _set)(client, options)
        return 0

    return run_command(act)


async def _list(client: Client, options: argparse.Namespace) -> None:
    if not (models := await client.models(options.query)):
        return notify("No model's name contains that.")
    if options.json:
        return print("\n".join(map(to_json, models)))
    defaults = await client.default_models()
    roles = [(defaults.primary, "primary"), (defaults.fallback, "fallback")]
    rows = [HEADINGS]
    for model in models:
        # Both may have one name, at two endpoints.
        role = next((each for each in roles if each[0] == model.name), None)
        roles = [each for each in roles if each is not role]
        rows.append(_row(model, role[1] if role else ""))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(literal("  ".join(map(str.ljust, row, widths)).rstrip()))
    return None


def _row(model: pb.Model, role: str) -> tuple[str, str, str, str, str, str]:
    prompt = completion = "?"
    if model.HasField("price"):
        prompt, completion = f"{model.price.prompt_usd:g}", f"{model.price.completion_usd:g}"
    window = f"{model.context_window:,}" + ("?" if model.window_is_assumed else "")
    breaker = pb.BreakerState.Name(model.breaker).removeprefix("BREAKER_STATE_").lower()
    if model.HasField("next_trial_time"):
        breaker += f" until {model.next_trial_time.ToDatetime(UTC).astimezone():%H:%M:%S}"
    return model.name, role, prompt, completion, window, breaker.replace("_", " ")


async def _set(client: Client, options: argparse.Namespace) -> None:
    defaults = await client.set_models(
        primary=options.primary, fallback=options.fallback, use_settings=options.action == "reset"
    )
    shown = f"Primary: {defaults.primary}\nFallback: {defaults.fallback or 'none'}"
    print(to_json(defaults) if options.json else literal(shown))
