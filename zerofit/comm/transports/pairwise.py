"""The transport for CPU ranks."""

from torch import Tensor

from zerofit.comm.transports.base import Deliver, Transport, Wait

_TAG = 1


class PairwiseTransport(Transport):
    """For gloo, whose own reduce-scatter all-reduces a full-size copy: each pair of ranks swaps shards directly."""

    needs_inbox = True

    def all_gather(self, full: Tensor, shard: Tensor, activity: str) -> Wait:
        link, parts = self.link, full.chunk(self.link.size)
        sends = [(peer, shard) for peer in link.peers]
        receives = [(peer, parts[peer]) for peer in link.peers]
        pending = link.post(sends, receives, _TAG, activity)
        if parts[link.rank].data_ptr() != shard.data_ptr():
            parts[link.rank].copy_(shard)
        return lambda: link.wait(pending, activity)

    def reduce_scatter(self, full: Tensor, inbox: Tensor | None, deliver: Deliver, activity: str) -> Wait:
        link, parts = self.link, full.chunk(self.link.size)
        peers = link.peers
        received = inbox.chunk(len(peers)) if peers and inbox is not None else ()
        sends = [(peer, parts[peer]) for peer in peers]
        pending = link.post(sends, list(zip(peers, received, strict=True)), _TAG, activity)

        def finish() -> None:
            link.wait(pending, activity)
            deliver([parts[link.rank], *received])

        return finish

    def swap_parts(self, received: Tensor, sent: Tensor, activity: str) -> Wait:
        link = self.link
        incoming, outgoing = received.chunk(link.size), sent.chunk(link.size)
        sends = [(peer, outgoing[peer]) for peer in link.peers]
        receives = [(peer, incoming[peer]) for peer in link.peers]
        pending = link.post(sends, receives, _TAG, activity)
        incoming[link.rank].copy_(outgoing[link.rank])
        return lambda: link.wait(pending, activity)
