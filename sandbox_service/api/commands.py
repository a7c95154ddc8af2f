"""Checks an ExecRequest, has the guest run it, and translates what comes back."""

import asyncio
import hashlib
import math
import secrets
import signal
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import ExitStack, aclosing, closing, suppress
from typing import Final

from sandbox_service import messages, metrics
from sandbox_service.egress.access import Contacts
from sandbox_service.egress.rules import host_patterns
from sandbox_service.guest import frames
from sandbox_service.guest.frames import ProtocolError
from sandbox_service.lifecycle import specs
from sandbox_service.lifecycle.launcher import Lease
from sandbox_service.lifecycle.proxy import PROXY_ENV
from sandbox_service.lifecycle.sandbox import LiveSandbox, SandboxOutOfMemoryError
from sandbox_service.settings import MIB, SandboxSettings
from workcell._server.credentials import parse_credentials
from workcell.errors import InvalidArgumentError
from workcell.sandbox import v1 as pb

DEFAULT_TIMEOUT_SECONDS = 120
DEFAULT_OUTPUT_BYTES = 16 * MIB
MAX_ID_BYTES = 256
MAX_TERMINAL_SIDE = 65535
# Past its command's timeout, a grant ends even if the guest never reports the exit.
GRANT_GRACE_SECONDS = 5
# A repeat may differ in these and still be the same command.
_NOT_PART_OF_COMMAND: Final = ("offset", "epoch", "timeout", "background", "max_output_bytes")

_Call = messages.Attach | messages.Exec


def guest_request(request: pb.ExecRequest, settings: SandboxSettings) -> _Call:
    _check(request)
    attach: messages.Attachment = {
        # No exec_id has a NUL, so no caller can name a command that has none.
        "id": request.exec_id or f"\0{secrets.token_hex(8)}",
        "epoch": request.epoch,
        "offset": request.offset,
        "background": request.background,
        "announce": False,
    }
    if not request.command and not request.argv:
        return {"op": "attach", **attach}
    default_timeout = 0 if request.background else DEFAULT_TIMEOUT_SECONDS
    timeout, cpu_limit = specs.seconds(request.timeout), specs.seconds(request.cpu_limit)
    most, cap = "max_timeout_seconds", "max_output_bytes"
    return {
        **attach,
        "authorities": None,
        "op": "run",
        "fingerprint": request.exec_id and _fingerprint(request),
        "command": request.command,
        "argv": list(request.argv),
        "cwd": request.cwd,
        "env": dict(request.env),
        "has_stdin": bool(request.stdin),
        "open_stdin": request.open_stdin,
        "terminal": terminal_size(request.terminal) if request.HasField("terminal") else None,
        "user": request.user,
        "login_shell": request.login_shell,
        "kill_descendants": request.kill_descendants,
        "read_only": request.read_only,
        "timeout": specs.bounded("timeout", timeout, default_timeout, settings, most),
        "cpu_limit": specs.bounded("cpu_limit", cpu_limit, 0, settings, most),
        "is_endless": _is_endless(request),
        "max_output_bytes": int(
            specs.bounded(cap, request.max_output_bytes, DEFAULT_OUTPUT_BYTES, settings, cap)
        ),
    }


async def run(
    lease: Lease, request: pb.ExecRequest, call: _Call, settings: SandboxSettings
) -> AsyncGenerator[pb.ExecResponse, None]:
    """`call` is the request's `guest_request`."""
    started = time.monotonic()
    try:
        async with aclosing(_run(lease, request, call, settings)) as replies:
            async for reply in replies:
                yield reply
    except SandboxOutOfMemoryError:  # No guest is left to report the exit.
        if request.background:
            raise
        result = messages.Exit(
            code=128 + signal.SIGKILL,
            reason="OUT_OF_MEMORY",
            seconds=time.monotonic() - started,
            cpu_seconds=0,
            peak_memory_bytes=0,
            dropped_bytes=0,
        )
        contacts = lease.proxy.access.contacts.of(call["id"])
        yield pb.ExecResponse(exit=_exit(lease.sandbox, result, contacts))


async def _run(
    lease: Lease, request: pb.ExecRequest, call: _Call, settings: SandboxSettings
) -> AsyncGenerator[pb.ExecResponse, None]:
    sandbox, spec, access = lease.sandbox, lease.claim.spec, lease.proxy.access
    has_network = bool(spec.allowed_hosts or request.allowed_hosts)
    call["announce"] = has_network or lease.proxy.is_open  # Then any command can use it.
    cap, stdin = settings.max_output_bytes, None
    if call["op"] == "run":
        if request.user:
            if not spec.run_as_root:
                raise InvalidArgumentError("BAD_USER", "user needs a sandbox with run_as_root.")
            sandbox.require_version(2, "user")
        if request.credentials or request.downloads_only:
            sandbox.require_version(1, "credentials and downloads_only")
        if not request.exec_id:  # Else an earlier request may have set the cap.
            cap = call["max_output_bytes"]
        stdin = once(request.stdin) if request.stdin else None
        if has_network:
            lease.proxy.open()
            call["env"] = {n: v for n, v in PROXY_ENV.items() if n not in spec.env} | call["env"]
            intercepts = bool(spec.credentials or request.credentials or request.downloads_only)
            call["authorities"] = lease.proxy.authorities(intercepts=intercepts)
        if not request.background:
            sandbox.expect_busy(call["timeout"])
    room = math.inf if _is_endless(request) else cap
    contacts, while_running = access.contacts.of(call["id"]), ExitStack()
    with sandbox.call(call) as stream, stream.feeding(stdin):
        while (frame := await stream.read())[0] != frames.END:
            kind, data = frame
            if (room := room - len(data)) < 0:
                raise ProtocolError("output went past its cap")
            if kind == frames.DATA:
                yield pb.ExecResponse(stdout=data)
            elif kind == frames.STDERR:
                yield pb.ExecResponse(stderr=data)
            elif call["announce"] and kind == frames.STARTED:
                contacts = while_running.enter_context(access.contacts.recording(call["id"]))
                if call["op"] == "run":  # The guest has checked that it is the same command.
                    while_running.enter_context(
                        access.grant(
                            request.allowed_hosts,
                            parse_credentials(request.credentials),
                            downloads_only=request.downloads_only,
                        )
                    )
                waiter = sandbox.spawn(_await_exit(sandbox, call))
                waiter.add_done_callback(lambda _: while_running.close())
        if request.background:
            yield pb.ExecResponse(started=pb.Started())
        else:
            while_running.close()
            yield pb.ExecResponse(exit=_exit(sandbox, await stream.finish(messages.Exit), contacts))


def run_request(
    lease: Lease, request: pb.ExecRequest, settings: SandboxSettings
) -> AsyncGenerator[pb.ExecResponse, None]:
    """For the service's own commands."""
    return run(lease, request, guest_request(request, settings), settings)


async def once(data: bytes) -> AsyncIterator[bytes]:
    yield data


def check_id(field: str, value: str) -> None:
    if len(value.encode()) > MAX_ID_BYTES or "\0" in value:
        raise InvalidArgumentError(
            "BAD_ID", f"{field} takes up to {MAX_ID_BYTES} bytes, and no NUL."
        )


def terminal_size(size: pb.TerminalSize) -> list[int]:
    if max(size.rows, size.columns) > MAX_TERMINAL_SIDE:
        raise InvalidArgumentError("BAD_SIZE", f"A terminal's side is at most {MAX_TERMINAL_SIDE}.")
    return [size.rows or 24, size.columns or 80]


def _check(request: pb.ExecRequest) -> None:
    is_throwaway = request.WhichOneof("target") != "sandbox_id"
    texts = [request.command, request.cwd, *request.argv]
    for is_wrong, message in (
        (request.command and request.argv, "Give command or argv, not both."),
        (not (request.command or request.argv or request.exec_id), "Give command or argv."),
        (request.argv and not request.argv[0], "argv must start with a program's name."),
        (any("\0" in text for text in texts), "command, argv and cwd can't hold a NUL."),
        (is_throwaway and request.exec_id, "exec_id needs a sandbox_id: use CreateSandbox."),
        (request.files and not is_throwaway, "files is for a throwaway sandbox: use WriteFile."),
        (request.background and not request.exec_id, "background needs an exec_id."),
        (request.open_stdin and not request.exec_id, "open_stdin needs an exec_id."),
        (request.offset and not request.exec_id, "offset needs an exec_id."),
    ):
        if is_wrong:
            raise InvalidArgumentError("BAD_COMMAND", message)
    check_id("exec_id", request.exec_id)
    check_id("user", request.user)
    specs.check_env(request.env)
    host_patterns(request.allowed_hosts)
    parse_credentials(request.credentials)


def _is_endless(request: pb.ExecRequest) -> bool:
    """Whether the caller takes any amount of output. One that only attaches can't know."""
    is_interactive = request.background or request.open_stdin or request.HasField("terminal")
    return not request.max_output_bytes and (
        is_interactive or not (request.command or request.argv)
    )


def _fingerprint(request: pb.ExecRequest) -> str:
    command = pb.ExecRequest()
    command.CopyFrom(request)
    for field in _NOT_PART_OF_COMMAND:
        command.ClearField(field)
    for credential in command.credentials:  # The guest could test guesses against the hash.
        credential.ClearField("value")
    return hashlib.sha256(command.SerializeToString(deterministic=True)).hexdigest()[:32]


async def _await_exit(sandbox: LiveSandbox, call: _Call) -> None:
    """On a stream of its own, which neither a slow caller nor one that hangs up can hold back."""
    timeout = call["timeout"] if call["op"] == "run" else 0
    with closing(sandbox.open({"op": "wait", "id": call["id"]})) as stream, suppress(TimeoutError):
        async with asyncio.timeout(timeout + GRANT_GRACE_SECONDS if timeout else None):
            await stream.read()


def _exit(sandbox: LiveSandbox, result: messages.Exit, contacts: Contacts) -> pb.Exit:
    try:
        ended = pb.Exit(
            code=result["code"],
            reason=pb.ExitReason.Value("EXIT_REASON_" + result["reason"]),
            peak_memory_bytes=result["peak_memory_bytes"],
            dropped_bytes=result["dropped_bytes"],
            killed_descendants=result.get("killed_descendants", False),
            refused_hosts=contacts.refused,
            reached_hosts=contacts.reached,
            gate_errors=contacts.errors,
        )
        ended.duration.FromNanoseconds(int(result["seconds"] * 1e9))
        ended.cpu_time.FromNanoseconds(int(result["cpu_seconds"] * 1e9))
    except (ValueError, OverflowError):
        raise ProtocolError("an exit is malformed") from None
    metrics.note_limit_hit(sandbox.id, result["reason"])
    if ended.dropped_bytes:
        metrics.note_limit_hit(sandbox.id, "OUTPUT_LIMIT")
    return ended
