"""Serves the job's torch.distributed store on a socket that the agent has bound.

torch would have rank 0 serve it on every interface, and it would go down with that rank.
"""

import signal
import socket
import sys


def serve(descriptor: int) -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1):  # a scheduler sends them to all, and the workers still need this
        signal.signal(number, signal.SIG_IGN)
    import torch

    with socket.socket(fileno=descriptor) as listener:
        host, port = listener.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)  # the server connects to itself
        _store = torch.distributed.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor
        )
        while True:
            signal.pause()


if __name__ == "__main__":
    serve(int(sys.argv[1]))
