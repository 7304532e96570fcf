"""Run a command on a kernel that really refuses some features: python without.py namespaces,landlock COMMAND"""

import ctypes
import errno
import os
import platform
import struct
import sys

UNSHARE = {"x86_64": 272, "aarch64": 97}[platform.machine()]
# As under Docker's default profile, and on a kernel older than 5.13.
REFUSALS = {"namespaces": (UNSHARE, errno.EPERM), "landlock": (444, errno.ENOSYS)}

rows = [(0x20, 0, 0, 0)]  # load the call's number
for number, error in (REFUSALS[name] for name in sys.argv[1].split(",")):
    rows += [(0x15, 0, 1, number), (0x06, 0, 0, 0x50000 | error)]
rows += [(0x06, 0, 0, 0x7FFF0000)]
program = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *row) for row in rows))
libc, zero = ctypes.CDLL(None), ctypes.c_long(0)
assert libc.prctl(38, ctypes.c_long(1), zero, zero, zero) == 0
assert libc.prctl(22, ctypes.c_long(2), struct.pack("HP", len(rows), ctypes.addressof(program)), zero, zero) == 0
os.execvp(sys.argv[2], sys.argv[2:])
