"""Bindings for Landlock and seccomp, Linux's unprivileged sandboxing mechanisms."""

import ctypes
import errno
import os
import platform
import stat
import struct
from contextlib import suppress

from outlast.tools.workspaces.access_rules import Access, AccessRules

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long
create_buffer = ctypes.create_string_buffer

# Each call's number on x86_64 and, where it exists, on aarch64. Portable builds of Python are
# made for old systems, so their `os` lacks `pidfd_open` and `memfd_create`.
_SYSCALL_TABLE = {
    "open": (2,), "creat": (85,), "openat": (257, 56), "truncate": (76, 45),
    "stat": (4,), "newfstatat": (262, 79), "statx": (332, 291),
    "access": (21,), "faccessat": (269, 48), "faccessat2": (439, 439),
    "mkdir": (83,), "mkdirat": (258, 34), "mknod": (133,), "mknodat": (259, 33),
    "rmdir": (84,), "unlink": (87,), "unlinkat": (263, 35),
    "rename": (82,), "renameat": (264, 38), "renameat2": (316, 276),
    "link": (86,), "linkat": (265, 37), "symlink": (88,), "symlinkat": (266, 36),
    "chmod": (90,), "fchmod": (91, 52), "fchmodat": (268, 53),
    "chown": (92,), "fchown": (93, 55), "lchown": (94,), "fchownat": (260, 54),
    "utime": (132,), "utimes": (235,), "futimesat": (261,), "utimensat": (280, 88),
    "setxattr": (188, 5), "lsetxattr": (189, 6), "fsetxattr": (190, 7),
    "removexattr": (197, 14), "lremovexattr": (198, 15), "fremovexattr": (199, 16),
    "socket": (41, 198), "socketpair": (53, 199), "connect": (42, 203), "listen": (50, 201),
    "sendto": (44, 206), "sendmsg": (46, 211), "sendmmsg": (307, 269),
    "kill": (62, 129), "tkill": (200, 130), "tgkill": (234, 131),
    "rt_sigqueueinfo": (129, 138), "rt_tgsigqueueinfo": (297, 240),
    "shmget": (29, 194), "shmat": (30, 196), "shmctl": (31, 195),
    "semget": (64, 190), "semop": (65, 193), "semctl": (66, 191), "semtimedop": (220, 192),
    "msgget": (68, 186), "msgsnd": (69, 189), "msgrcv": (70, 188), "msgctl": (71, 187),
    "mq_open": (240, 180), "mq_unlink": (241, 181),
    "add_key": (248, 217), "request_key": (249, 218), "keyctl": (250, 219),
    "bpf": (321, 280), "perf_event_open": (298, 241), "userfaultfd": (323, 282),
    "fanotify_init": (300, 262), "ioctl": (16, 29), "prlimit64": (302, 261),
    "capget": (125, 90), "capset": (126, 91), "seccomp": (317, 277), "memfd_create": (319, 279),
    "inotify_init1": (294, 26), "inotify_add_watch": (254, 27), "inotify_rm_watch": (255, 28),
    "pidfd_send_signal": (424, 424), "io_uring_setup": (425, 425),
    "openat2": (437, 437), "pidfd_open": (434, 434), "pidfd_getfd": (438, 438),
    "landlock_create_ruleset": (444, 444), "landlock_add_rule": (445, 445),
    "landlock_restrict_self": (446, 446),
}  # fmt: skip
# Later system calls have not been reviewed. They fail with ENOSYS, which programs handle.
_FIRST_UNREVIEWED_SYSCALL = 452
_COLUMN, _ARCHITECTURE = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}[platform.machine()]
SYSCALL_NUMBERS = {name: row[_COLUMN] for name, row in _SYSCALL_TABLE.items() if len(row) > _COLUMN}


def invoke_syscall(name: str, *arguments: object) -> int:
    long_arguments = (ctypes.c_long(item) if isinstance(item, int) else item for item in arguments)
    result: int = _libc.syscall(ctypes.c_long(SYSCALL_NUMBERS[name]), *long_arguments)
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")
    return result


def drop_privileges() -> None:
    """Drop capabilities permanently, except root's overrides of file ownership.

    Landlock still restricts those overrides.
    """
    _libc.prctl(38, 1, 0, 0, 0)  # no new privileges
    header = struct.pack("Ii", 0x20080522, 0)
    capabilities = create_buffer(24)
    invoke_syscall("capget", header, capabilities)
    retained_capabilities = struct.unpack_from("I", capabilities)[0] & 0b1010
    invoke_syscall(
        "capset",
        header,
        struct.pack("6I", retained_capabilities, retained_capabilities, 0, 0, 0, 0),
    )


# Landlock

SIGNAL_SCOPE_VERSION = 6
"""The first Landlock ABI version that can scope signals to the sandbox."""
_READ_RIGHTS = 0b1101
_MAKE_SOCKET = 1 << 9
_MAKE_DEVICES = 1 << 6 | 1 << 11
_FILE_RIGHTS = 0b111 | 1 << 14
_CONNECT_TCP = 0b10


def get_landlock_version() -> int:
    return invoke_syscall("landlock_create_ruleset", None, 0, 1)


def apply_landlock(access_rules: AccessRules, *, is_broker: bool) -> None:
    """Restrict this process. Landlock grants only entire trees, so the broker enforces the rest."""
    version = get_landlock_version()
    supported_rights = (1 << (15 if version >= 3 else 14)) - 1
    network_rights = _CONNECT_TCP if version >= 4 and not is_broker else 0
    scopes = 0b11 if version >= SIGNAL_SCOPE_VERSION else 0
    ruleset = invoke_syscall(
        "landlock_create_ruleset",
        struct.pack("3Q", supported_rights, network_rights, scopes),
        24,
        0,
    )
    rights = {
        Access.READ: _READ_RIGHTS,
        Access.WRITE: supported_rights & ~_MAKE_DEVICES
        if is_broker
        else _READ_RIGHTS | _MAKE_SOCKET,
    }
    for path, access in access_rules.rules.items():
        if access:
            with suppress(FileNotFoundError, PermissionError, NotADirectoryError):
                fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
                mask = supported_rights if stat.S_ISDIR(os.fstat(fd).st_mode) else _FILE_RIGHTS
                rule = struct.pack("=Qi", rights[access] & mask, fd)
                invoke_syscall("landlock_add_rule", ruleset, 1, rule, 0)
                os.close(fd)
    invoke_syscall("landlock_restrict_self", ruleset, 0)
    os.close(ruleset)


# seccomp

BpfProgram = list[tuple[int, int, int, int]]
_LOAD = 0x20
_IF_EQUAL = 0x15
_IF_AT_LEAST = 0x35
_IF_ANY_BIT = 0x45
_RETURN = 0x06

NEW_LISTENER = 8
ALLOW: BpfProgram = [(_RETURN, 0, 0, 0x7FFF0000)]
NOTIFY: BpfProgram = [(_RETURN, 0, 0, 0x7FC00000)]


def return_errno(code: int) -> BpfProgram:
    """Return a program that skips the system call with errno `code`. With 0, it reports success."""
    return [(_RETURN, 0, 0, 0x50000 | code)]


def branch_on_flags(
    argument_index: int, mask: int, then: BpfProgram, otherwise: BpfProgram
) -> BpfProgram:
    return [
        (_LOAD, 0, 0, 16 + 8 * argument_index),
        (_IF_ANY_BIT, 0, len(then), mask),
        *then,
        *otherwise,
    ]


def install_seccomp_filter(rules: dict[str, BpfProgram]) -> int:
    """Install the filter for this process and its descendants. Return the notification fd."""
    unsupported = return_errno(errno.ENOSYS)
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _ARCHITECTURE), *unsupported]
    program += [(_LOAD, 0, 0, 0), (_IF_AT_LEAST, 0, 1, _FIRST_UNREVIEWED_SYSCALL), *unsupported]
    for name, rule in rules.items():
        if name in SYSCALL_NUMBERS:
            program += [(_IF_EQUAL, 0, len(rule), SYSCALL_NUMBERS[name]), *rule]
    program += ALLOW
    # 32 is WAIT_KILLABLE_RECV: once the broker has received a call, no signal restarts it.
    flags = NEW_LISTENER | 32
    code = create_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    return invoke_syscall(
        "seccomp", 1, flags, struct.pack("HP", len(program), ctypes.addressof(code))
    )
