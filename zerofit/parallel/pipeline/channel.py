"""Messages between the ranks of one pipeline. Their shapes go ahead on the host, so each may have its own."""

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from zerofit.comm.ordering.exchange import post_bytes, receive_bytes
from zerofit.comm.transports.base import Transport, Wait
from zerofit.device import dense

_TAG = 3


class Message(NamedTuple):
    content: Any
    """It travels as a pickle, from a rank of this job."""
    tensors: Sequence[Tensor | None]


class Channel:
    """For one step. None in a message's place says that the sender has nothing: no micro-batch, or an error."""

    def __init__(self, transport: Transport, device: torch.device) -> None:
        self._transport, self._link, self._device = transport, transport.link, device
        self._sending: dict[int, list[Wait]] = {}
        self._arriving: dict[object, tuple[Message | None, list[Wait]]] = {}

    def send(self, message: Message | None, peer: int) -> None:
        self._finish_sending(peer)  # or the tensors of all sends would stay in memory
        activity = f"sending to pipeline stage {peer}"
        tensors = [None if each is None else dense(each) for each in message.tensors] if message else []
        outlines = [None if each is None else (each.shape, each.dtype) for each in tensors]
        header = post_bytes(self._link, pickle.dumps(message and (message.content, outlines)), peer, _TAG, activity)
        waits = [self._transport.send(each, peer, activity) for each in tensors if each is not None]
        self._sending[peer] = [lambda: self._link.wait(header, activity), *waits]

    def start_receiving(self, key: object, peer: int) -> None:
        activity = f"receiving from pipeline stage {peer}"
        if (header := pickle.loads(receive_bytes(self._link, peer, _TAG, activity))) is None:
            self._arriving[key] = None, []
            return
        content, outlines = header
        tensors = [each and torch.empty(each[0], dtype=each[1], device=self._device) for each in outlines]
        waits = [self._transport.receive(each, peer, activity) for each in tensors if each is not None]
        self._arriving[key] = Message(content, tensors), waits

    def take(self, key: object) -> Message | None:
        message, waits = self._arriving.pop(key)
        for wait in waits:
            wait()
        return message

    def finish(self) -> None:
        for peer in list(self._sending):
            self._finish_sending(peer)

    def _finish_sending(self, peer: int) -> None:
        for wait in self._sending.pop(peer, ()):
            wait()
