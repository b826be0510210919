"""Serves the job's torch.distributed store on a socket that the agent has bound.

torch would have rank 0 serve it on every interface, and it would go down with that rank.
"""

import signal
import socket
import sys


def serve(descriptor: int) -> None:
    import torch

    with socket.socket(fileno=descriptor) as listener:
        host, port = listener.getsockname()[:2]
        _store = torch.distributed.TCPStore(
            host, port, is_master=True, wait_for_workers=False, master_listen_fd=descriptor
        )
        while True:
            signal.pause()


if __name__ == "__main__":
    serve(int(sys.argv[1]))
