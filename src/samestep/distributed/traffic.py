"""Whether this process is moving data, which stands for progress where there are no batches to count."""

import contextlib
import socket
import struct
from pathlib import Path

import psutil

FILE_BYTES, SOCKET_BYTES = 64 * 1024, 4 * 1024  # between two looks. Heartbeats and keep-alives stay below these
SENT_AND_RECEIVED = struct.Struct("120xQQ")  # tcpi_bytes_acked and tcpi_bytes_received, in Linux's struct tcp_info


class Traffic:
    def __init__(self, ranks: int) -> None:
        self.ranks, self.files = ranks, 0
        self.sockets: dict[str, int] = {}

    def moves(self) -> bool:
        """Since the last call. Linux counts `read` and `write` for each process, but not `recv` and `send`."""
        files, sockets = self.files, self.sockets
        self.files, self.sockets = _file_bytes(), _socket_bytes()
        exchanged = sum(count - sockets.get(name, 0) for name, count in self.sockets.items())
        return self.files - files > FILE_BYTES + 4096 * self.ranks or exchanged > SOCKET_BYTES + 256 * self.ranks


def _file_bytes() -> int:
    counters = getattr(psutil.Process(), "io_counters", lambda: None)()
    return getattr(counters, "read_chars", 0) + getattr(counters, "write_chars", 0)


def _socket_bytes() -> dict[str, int]:
    """For each open TCP connection. Other systems than Linux give none."""
    found = {}
    for entry in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError, struct.error):  # It has been closed meanwhile, or it is not TCP.
            name = str(entry.readlink())
            if name.startswith("socket:"):
                # With SOCK_NONBLOCK, Python leaves the descriptor's own mode alone.
                borrowed = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=int(entry.name))
                try:
                    info = borrowed.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, SENT_AND_RECEIVED.size)
                finally:
                    borrowed.detach()
                found[name] = sum(SENT_AND_RECEIVED.unpack(info))
    return found
