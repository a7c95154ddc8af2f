"""What the guest asks of the kernel, on top of the container's own confinement."""

import ctypes
import errno
import os
import struct

from .gvisor import IS_GVISOR

_libc = ctypes.CDLL(None, use_errno=True)
_PR_SET_DUMPABLE, _PR_SET_SECCOMP, _SECCOMP_MODE_FILTER = 4, 22, 2
_CAPABILITIES_VERSION, _CAP_LEASE = 0x20080522, 28

# System call numbers, as (x86-64, Arm64). None where that machine has no such call.
_Call = tuple[int, int | None]
_AUDIT_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_X32_CALLS = 0x40000000
_FALLOCATE, _IOCTL, _IO_URING_SETUP = (285, 47), (16, 29), (425, 425)
_SETPRIORITY, _OPEN, _OPENAT, _OPENAT2 = (141, 140), (2, None), (257, 56), (437, 437)
_SETPGID = (109, 154)
_SETGROUPS, _SETRESGID, _SETRESUID = (116, 159), (119, 149), (117, 147)
# prlimit64, sched_setscheduler, sched_setaffinity, sched_setattr
_TAKE_A_PID = [(302, 261), (144, 119), (203, 122), (314, 274)]
# kill, tkill, tgkill, rt_sigqueueinfo, rt_tgsigqueueinfo
_SIGNAL_A_PID = [(62, 129), (200, 130), (234, 131), (129, 138), (297, 240)]
# FS_IOC_RESVSP, FS_IOC_RESVSP64 and FS_IOC_ZERO_RANGE are fallocate by other names.
_ALLOCATING_IOCTLS = [0x40305828, 0x4030582A, 0x40305839]
# With FICLONE and FICLONERANGE, it reads a file and leaves no access time on overlayfs, XFS and
# Btrfs. Programs fall back on reading, since many file systems and older kernels lack all three.
_COPY_FILE_RANGE, _CLONING_IOCTLS = (326, 285), [0x40049409, 0x4020940D]
# FS_IOC_SETFLAGS and FS_IOC_FSSETXATTR, as chattr uses them.
_ATTRIBUTE_IOCTLS = [0x40086602, 0x401C5820]
_CHANGE_METADATA: list[_Call] = [  # Landlock lets these through.
    *[(90, None), (91, 52), (268, 53), (452, 452)],  # chmod
    *[(92, None), (93, 55), (94, None), (260, 54)],  # chown
    *[(132, None), (235, None), (261, None), (280, 88)],  # utime
    *[(188, 5), (189, 6), (190, 7), (463, 463), (469, 469)],  # setxattr, file_setattr
    *[(197, 14), (198, 15), (199, 16), (466, 466)],  # removexattr
    (76, 45),  # truncate
]
_CHANGE_NAMES: list[_Call] = [
    *[(83, None), (258, 34), (133, None), (259, 33)],  # mkdir, mknod
    *[(85, None), (49, 200)],  # creat, bind
    *[(86, None), (265, 37), (88, None), (266, 36)],  # link, symlink
    *[(82, None), (264, 38), (316, 276)],  # rename
    *[(84, None), (87, None), (263, 35)],  # rmdir, unlink
]

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _FAIL = 0x7FFF0000, 0x00050000
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16

_LANDLOCK_CREATE_RULESET, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT_SELF = 444, 445, 446
_LANDLOCK_WRITE_FILE = 1 << 1
_LANDLOCK_REMOVE_AND_MAKE = 0b1_1111_1111 << 4
_HARMLESS_DEVICES = ["/dev/null", "/dev/zero", "/dev/tty", "/dev/ptmx", "/dev/pts"]


def protect_guest() -> None:
    """Hides the guest's descriptors and memory from commands, which run as the same user.

    The filter, which commands inherit, keeps them from starving the guest, from taking disk space
    faster than it can be watched, and from copying a file unseen by TrackFiles.
    """
    _check(_libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0))
    _install(
        _deny(_FALLOCATE, errno.EOPNOTSUPP),
        _deny(_IO_URING_SETUP, errno.ENOSYS),
        _deny(_COPY_FILE_RANGE, errno.ENOSYS),
        *(_deny(_IOCTL, errno.EOPNOTSUPP, (1, _IF_EQUAL, code)) for code in _CLONING_IOCTLS),
        *(_deny(_IOCTL, errno.EOPNOTSUPP, (1, _IF_EQUAL, code)) for code in _ALLOCATING_IOCTLS),
        *(_deny(call, errno.EPERM, (0, _IF_EQUAL, 1)) for call in _TAKE_A_PID),
        _deny(_SETPRIORITY, errno.EPERM, (1, _IF_EQUAL, 1)),
        _deny(_SETPRIORITY, errno.EPERM, (0, _IF_EQUAL, os.PRIO_USER)),
        # Linux drops the signals that are sent to PID 1, and gVisor would deliver them.
        *(_deny(call, 0, (0, _IF_EQUAL, 1)) for call in _SIGNAL_A_PID if IS_GVISOR),
        # There commands share its session, and could join its process group to signal that.
        _deny(_SETPGID, errno.EPERM, (1, _IF_EQUAL, 1)) if IS_GVISOR else [],
    )


def drop_relay_capability() -> None:
    """Gives up CAP_LEASE, which a root sandbox's container has only for its relay to keep.

    No process can trace another that has a capability which it lacks, and under no-new-privileges
    a command can't get this one back.
    """
    if os.getuid() == 0:
        header = ctypes.create_string_buffer(struct.pack("=Ii", _CAPABILITIES_VERSION, 0))
        sets = (
            ctypes.c_uint32 * 6
        )()  # Effective, permitted, inheritable; then their upper halves.
        _check(_libc.capget(header, sets))
        for index in range(3):
            sets[index] &= ~(1 << _CAP_LEASE)
        _check(_libc.capset(header, sets))


def become(uid: int, gid: int, groups: tuple[int, ...]) -> None:
    """Holds for the calling thread and all that it starts. libc would change every thread."""
    machine = os.uname().machine == "aarch64"
    listed = struct.pack(f"={len(groups)}I", *groups)
    try:
        _check(_libc.syscall(_SETGROUPS[machine], len(groups), listed))
        _check(_libc.syscall(_SETRESGID[machine], gid, gid, gid))
        _check(_libc.syscall(_SETRESUID[machine], uid, uid, uid))
    finally:  # Each change resets this to the host's default.
        _check(_libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0))


def forbid_writes() -> None:
    """Holds for the calling thread and all that it starts.

    A filter can't see paths, so on a kernel without Landlock /dev/null can't be written either.
    """
    for_writing = os.O_WRONLY | os.O_RDWR
    if _landlock():
        # Before its third version, Landlock let a read-only open truncate.
        calls, flags, unless = _CHANGE_METADATA, os.O_TRUNC, for_writing
    else:
        calls = _CHANGE_METADATA + _CHANGE_NAMES
        flags, unless = os.O_TRUNC | os.O_CREAT | for_writing, 0
    _install(
        *(_deny(call, errno.EROFS) for call in calls),
        *(_deny(_IOCTL, errno.EROFS, (1, _IF_EQUAL, code)) for code in _ATTRIBUTE_IOCTLS),
        _deny(_OPEN, errno.EROFS, (1, _IF_ANY_BIT, flags), unless),
        _deny(_OPENAT, errno.EROFS, (2, _IF_ANY_BIT, flags), unless),
        _deny(_OPENAT2, errno.ENOSYS),
    )


def sync_file_system(path: str) -> None:
    """Returns once all that was written there would survive a loss of power."""
    folder = os.open(path, os.O_RDONLY)
    try:
        _check(_libc.syncfs(folder))
    finally:
        os.close(folder)


def _landlock() -> bool:
    handled = struct.pack("=Q", _LANDLOCK_WRITE_FILE | _LANDLOCK_REMOVE_AND_MAKE)
    ruleset = _libc.syscall(_LANDLOCK_CREATE_RULESET, handled, ctypes.c_size_t(len(handled)), 0)
    if ruleset < 0:
        return False
    try:
        for path in filter(os.path.exists, _HARMLESS_DEVICES):
            device = os.open(path, os.O_PATH)
            rule = struct.pack("=Qi", _LANDLOCK_WRITE_FILE, device)
            added = _libc.syscall(_LANDLOCK_ADD_RULE, ruleset, 1, rule, 0)
            os.close(device)
            _check(added)
        _check(_libc.syscall(_LANDLOCK_RESTRICT_SELF, ruleset, 0))
    finally:
        os.close(ruleset)
    return True


def _instruction(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return struct.pack("=HBBI", code, skip_if_true, skip_if_false, value)


def _deny(
    call: _Call, error: int, when: tuple[int, int, int] | None = None, unless_bits: int = 0
) -> list[bytes]:
    """`when` is an argument's index, a test and a value. `unless_bits` tests the same argument."""
    number = call[os.uname().machine == "aarch64"]
    if number is None:
        return []
    body = [_instruction(_RETURN, _FAIL | error)]
    if when:
        argument, test, value = when
        body[:0] = [
            _instruction(_LOAD, _ARGUMENTS_AT + 8 * argument),
            _instruction(test, value, skip_if_false=2),
            _instruction(_IF_ANY_BIT, unless_bits, skip_if_true=1),
        ]
    head = [_instruction(_LOAD, _NUMBER_AT), _instruction(_IF_EQUAL, number, 0, len(body))]
    return head + body


def _install(*rules: list[bytes]) -> None:
    # The 32-bit interfaces number their calls differently, and would be a way round the rules.
    program = [
        _instruction(_LOAD, _ARCHITECTURE_AT),
        _instruction(_IF_EQUAL, _AUDIT_ARCHITECTURES[os.uname().machine], skip_if_false=2),
        _instruction(_LOAD, _NUMBER_AT),
        _instruction(_IF_AT_LEAST, _X32_CALLS, skip_if_false=1),
        _instruction(_RETURN, _FAIL | errno.ENOSYS),
        *(instruction for rule in rules for instruction in rule),
        _instruction(_RETURN, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(program))
    described = struct.pack("HP", len(program), ctypes.addressof(code))
    _check(_libc.prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, described, 0, 0))


def _check(result: int) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
