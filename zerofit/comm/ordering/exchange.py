"""Small JSON messages from every rank to every rank, on the host, so that a device never has to be waited for."""

import json
from typing import Any

import torch

from zerofit.comm.link import GroupLink, Link, Pending

_TAG = 0
_FRAME_BYTES = 2048
_HEADER_BYTES = 8


def all_gather(link: Link | GroupLink, message: Any, activity: str) -> dict[int, Any]:
    """The distinct messages of all ranks, each under the lowest rank that sent it, in rank order.

    Equal messages merge on the way, so ranks that agree pay log2(ranks) hops of one small frame.
    """
    senders = {json.dumps(message): link.rank}
    distance = 1
    while distance < link.size:
        for text, rank in json.loads(_pass_on(link, json.dumps(senders).encode(), distance, activity)).items():
            senders[text] = min(rank, senders.get(text, rank))
        distance *= 2
    return {senders[text]: json.loads(text) for text in sorted(senders, key=senders.__getitem__)}


def _pass_on(link: Link | GroupLink, payload: bytes, distance: int, activity: str) -> bytes:
    """Send to the rank `distance` ahead, and receive from the one as far behind."""
    ahead, behind = (link.rank + distance) % link.size, (link.rank - distance) % link.size
    sending = post_bytes(link, payload, ahead, _TAG, activity)
    received = receive_bytes(link, behind, _TAG, activity)
    link.wait(sending, activity)
    return received


def post_bytes(link: Link | GroupLink, payload: bytes, peer: int, tag: int, activity: str) -> Pending:
    outgoing = bytearray(len(payload).to_bytes(_HEADER_BYTES, "little") + payload).ljust(_FRAME_BYTES)
    # The receiver must know a length before it can receive. So a frame of fixed size goes first, and then any rest.
    frame, rest = outgoing[:_FRAME_BYTES], outgoing[_FRAME_BYTES:]
    parts = [torch.frombuffer(part, dtype=torch.uint8) for part in (frame, rest) if part]
    return link.post([(peer, part) for part in parts], [], tag, activity)


def receive_bytes(link: Link | GroupLink, peer: int, tag: int, activity: str) -> bytes:
    def receive(size: int) -> bytearray:
        buffer = bytearray(size)
        link.wait(link.post([], [(peer, torch.frombuffer(buffer, dtype=torch.uint8))], tag, activity), activity)
        return buffer

    incoming = receive(_FRAME_BYTES)
    end = _HEADER_BYTES + int.from_bytes(incoming[:_HEADER_BYTES], "little")
    if end > _FRAME_BYTES:
        incoming += receive(end - _FRAME_BYTES)
    return bytes(incoming[_HEADER_BYTES:end])
