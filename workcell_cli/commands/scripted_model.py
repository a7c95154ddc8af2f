"""`workcell scripted-model`."""

from workcell.testing import ScriptedModel
from workcell_cli.arguments import Parser
from workcell_cli.signals import Stop, run_command


def main(argv: list[str]) -> int:
    parser = Parser("scripted-model", "A scripted stand-in for OpenRouter.")
    parser.add_argument("script", help="a JSON file of turns")
    parser.add_argument("--listen", default="127.0.0.1:0", metavar="ADDR", help="HOST:PORT")
    options = parser.parse_args(argv)
    model = ScriptedModel.from_file(options.script, listen=options.listen, max_recorded=0)

    async def serve(stop: Stop) -> int:
        async with model:
            with stop.deferred():
                print(f"listening on {model.base_url}", flush=True)
                await stop.requested.wait()
        return 0

    return run_command(serve)
