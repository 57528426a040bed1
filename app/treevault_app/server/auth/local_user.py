"""Whether the other end of a loopback connection belongs to the account that runs the server."""

import os
import struct
import sys
from contextlib import suppress
from ipaddress import IPv6Address, ip_address

from anyio import to_thread

End = tuple[str, int]

_LOOKS = 3
"""The kernel's list can skip a socket when others close while it is being read."""


class Peer:
    """The two ends of a connection. They come from the socket, so no header can forge them."""

    def __init__(self, theirs: End, ours: End) -> None:
        self._theirs, self._ours, self._is_owner = theirs, ours, False

    async def is_owner(self) -> bool:
        if not self._is_owner:
            look = owns_in_proc if sys.platform == "linux" else owns_in_processes
            self._is_owner = await to_thread.run_sync(look, self._theirs, self._ours)
        return self._is_owner


def owns_in_proc(theirs: End, ours: End) -> bool:
    """Look the socket up in Linux's /proc/net, which names each socket's account."""
    for table in ("tcp", "tcp6") * _LOOKS:
        ends = f" {_as_in_proc(theirs, table)} {_as_in_proc(ours, table)} "
        with suppress(FileNotFoundError), open(f"/proc/net/{table}") as sockets:
            for line in sockets:
                if ends in line:
                    account, _, inode = line.split()[7:10]
                    # A socket that was closed has no inode, and is listed as root's.
                    return int(account) == os.geteuid() and inode != "0"
    return False


def owns_in_processes(theirs: End, ours: End) -> bool:
    """Look for the socket in this account's processes, which works on macOS."""
    import psutil

    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.uids().effective == os.geteuid():
                for found in process.net_connections("tcp"):
                    if (found.laddr, found.raddr) == (theirs, ours):
                        return True
    return False


def _as_in_proc(end: End, table: str) -> str:
    address = ip_address(end[0])
    if table == "tcp6" and address.version == 4:
        address = IPv6Address(f"::ffff:{address}")
    words = struct.iter_unpack("=I", address.packed)
    return "".join(f"{word:08X}" for (word,) in words) + f":{end[1]:04X}"
