"""The JSON messages between the service and a guest, which imports this only for mypy.

A guest outlives an upgrade of the service. So a key keeps its name and meaning, and a change that
an older guest would misread raises `guest.frames.VERSION`.
"""

from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict  # pydantic refuses typing's own before Python 3.12.

Count = Annotated[int, Field(ge=0, lt=1 << 63)]
Time = Annotated[float, Field(allow_inf_nan=False)]


class DiskShare(TypedDict):
    quota: int
    elsewhere: int  # What the tenant's other sandboxes store.


class Prepare(TypedDict):
    op: Literal["prepare"]
    env: dict[str, str]
    folders: list[str]
    disk_bytes: int
    memory_bytes: int
    processes: int
    host_reserve_bytes: int
    # Where its files come from: the image, a checkpoint's layer, an archive that is yet to be
    # unpacked, or its own time before a pause.
    files: NotRequired[Literal["image", "layer", "archive", "own"]]
    start_time: NotRequired[float]  # With its own files: what `Prepared` said the first time.
    used_bytes: NotRequired[int]  # What they take up, until it has measured them itself.
    ended_by: NotRequired[str]  # The exit reason of what was running when its last guest ended.


class Claim(TypedDict):
    op: Literal["claim"]
    record: str
    ttl: float
    env: dict[str, str]
    disk_share: DiskShare | None
    keeps_files: bool  # When it expires.


class Touch(TypedDict):
    op: Literal["touch"]
    epoch: NotRequired[int]
    keep_alive: NotRequired[float]
    keeps_files: NotRequired[bool]  # A resumed guest keeps them until its record says it runs.


class Hold(TypedDict):
    """`freeze` stops the processes while its stream is open, and `halt` ends them for a pause."""

    op: Literal["freeze", "halt"]
    epoch: int


class Control(TypedDict):
    op: Literal["describe", "accept", "free_memory"]


class PollUsage(TypedDict):
    op: Literal["usage"]
    disk_share: DiskShare | None


class Measured(TypedDict):
    op: Literal["measured"]
    disk_bytes: int


class Attachment(TypedDict):
    id: str
    epoch: int
    offset: int
    background: bool
    announce: bool  # Whether to send STARTED.


class Attach(Attachment):
    op: Literal["attach"]


class Exec(Attachment):
    op: Literal["run"]
    fingerprint: str  # Empty for a command that no later call can name.
    command: str
    argv: list[str]
    cwd: str
    env: dict[str, str]
    has_stdin: bool
    open_stdin: bool
    terminal: list[int] | None
    user: str
    login_shell: bool
    kill_descendants: bool
    read_only: bool
    timeout: float
    cpu_limit: float
    is_endless: bool
    max_output_bytes: int
    authorities: str | None  # Certificates to trust, in PEM. None if it has no network.


class Wait(TypedDict):
    op: Literal["wait"]
    id: str


class Signal(TypedDict):
    op: Literal["signal"]
    id: str
    signal: int
    epoch: int


class WriteStdin(TypedDict):
    op: Literal["write_stdin"]
    id: str
    close: bool
    operation_id: NotRequired[str]
    offset: NotRequired[int]


class Resize(TypedDict):
    op: Literal["resize"]
    id: str
    size: list[int]


class Connect(TypedDict):
    op: Literal["connect"]
    port: int
    epoch: NotRequired[int]


class Perform(TypedDict):
    op: Literal["perform"]
    name: str  # Of a function in `guest.workspace`.
    request: dict[str, Any]  # Every field of the RPC's request, whose stub is their type.
    has_source: bool
    epoch: int


class Prepared(TypedDict):
    version: int
    start_time: Time  # By its own clock. What has changed in its root since is its own doing.
    is_gvisor: NotRequired[bool]


class Halted(TypedDict):
    epoch: Annotated[int, Field(ge=0)]
    disk_bytes: Count
    needs_measuring: NotRequired[bool]  # The guest could not count all of its files.


class Claimed(TypedDict):
    has_room: bool


class Description(TypedDict):
    version: NotRequired[int]  # The guest of 0.1.0 sends none.
    record: str
    seconds_left: float
    is_busy: bool
    start_time: NotRequired[Time]
    folders: NotRequired[list[str]]
    is_gvisor: NotRequired[bool]


class UsageReport(TypedDict):
    disk_bytes: Count
    memory_bytes: Count
    is_settled: bool  # It will stay as it is until something is started.
    needs_measuring: bool


class Exit(TypedDict):
    code: int
    reason: str
    seconds: float
    cpu_seconds: float
    peak_memory_bytes: int
    dropped_bytes: int
    killed_descendants: NotRequired[bool]


class Performed(TypedDict):
    result: dict[str, Any]  # The RPC's reply as JSON, which the service parses against its proto.


_OfCommand = Attach | Exec | Wait | Signal | WriteStdin | Resize
_OfSandbox = Prepare | Claim | Touch | Hold | Control | PollUsage | Measured
Request = _OfSandbox | _OfCommand | Connect | Perform
