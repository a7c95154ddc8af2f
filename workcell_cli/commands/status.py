"""`workcell status`."""

import time
from datetime import UTC

from workcell._client.client import Client
from workcell._common.channels import DEFAULT_AGENT_ADDRESS
from workcell.agent import v1 as pb
from workcell_cli.arguments import Parser
from workcell_cli.display import to_json
from workcell_cli.signals import Stop, run_command
from workcell_cli.tables import clock_time, print_table

DESCRIPTION = """\
Shows the unfinished tasks of each tenant, and how calls to each model went in the
last 15 minutes, over all replicas. It needs the operator's token."""
QUEUE_HEADINGS = ("TENANT", "RUNNING", "WAITING", "QUEUED", "LONGEST QUEUED")
MODEL_HEADINGS = ("MODEL", "DEFAULT", "BREAKER", "LAST ERROR", "CALLS", "FAILED", "MEAN")


def main(argv: list[str]) -> int:
    parser = Parser("status", DESCRIPTION)
    parser.add_argument("--json", action="store_true", help="print protobuf's JSON form")
    parser.add_server("the agent service (%(default)s)", DEFAULT_AGENT_ADDRESS)
    options = parser.parse_args(argv)

    async def act(_: Stop) -> int:
        async with Client(options.server, plaintext=options.plaintext) as client:
            status = await client.status()
        if options.json:
            print(to_json(status))
        else:
            _print(status)
        return 0

    return run_command(act)


def _print(status: pb.GetStatusResponse) -> None:
    queue, slots = status.queue, "slot" if status.task_slots == 1 else "slots"
    if status.is_cluster:
        print(f"Replicas: {status.replicas:,}")
    print(
        f"Tasks: {queue.running:,} running in {status.task_slots:,} {slots}, {queue.waiting:,} "
        f"waiting for an answer, {queue.queued:,} queued of at most {status.max_queued_tasks:,}\n"
    )
    if status.tenants:
        print_table(QUEUE_HEADINGS, map(_queue_row, status.tenants), numbers=4)
        print()
    print_table(MODEL_HEADINGS, (_model_row(m, status.replicas) for m in status.models), numbers=3)


def _queue_row(queue: pb.QueueStatus) -> list[str]:
    waited = clock_time(max(time.time() - queue.oldest_queued_time.seconds, 0))
    counts = (f"{count:,}" for count in (queue.running, queue.waiting, queue.queued))
    return [queue.tenant, *counts, waited if queue.queued else "-"]


def _model_row(model: pb.ModelHealth, replicas: int) -> list[str]:
    breaker = pb.BreakerState.Name(model.breaker).removeprefix("BREAKER_STATE_").lower()
    if model.open_replicas and replicas > 1:
        breaker += f" in {model.open_replicas} of {replicas}"
    failed_at = model.last_error_time.ToDatetime(UTC).astimezone()
    mean = model.mean_duration.ToTimedelta().total_seconds()
    return [
        model.name,
        "primary" if model.is_primary else "fallback" if model.is_fallback else "",
        breaker.replace("_", " "),
        f"{model.last_error_reason} at {failed_at:%H:%M:%S}" if model.failed_calls else "-",
        f"{model.calls:,}",
        f"{model.failed_calls:,}",
        f"{mean:.1f} s" if model.HasField("mean_duration") else "-",
    ]
