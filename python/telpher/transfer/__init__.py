"""Reads and writes another process's tensors while that process does nothing.

An Agent registers memory as a Region. Hand its address and the region's key to a peer, by any means. The peer
connects an Endpoint, and posts puts and gets on it. Each returns a Request at once.

A side of a request is a Region, a Key, a Span, or a list of those. `go doc github.com/telpher-io/telpher/transfer`
has the promises, the paths and the limits, and help(telpher) the rules for a fork.

A dropped request runs on, and keeps its regions, endpoint and agent. The next flush reports its failure.
Closing and exit cancel requests, so flush first. A registered tensor stays in its place, as an attached one does.

On a GPU:
    A request follows the work that the current stream holds when it is posted, and posting does not wait for that.
    Host tensors follow no stream, pinned or not. Nothing orders a peer's requests against the target's own kernels,
    so synchronise before you tell a peer to go on.

    Between processes of one user on one host, tensors take CUDA IPC. They take TCP instead if the target has
    PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, and Endpoint.route says so.
"""

from ._address import Address
from ._agent import Agent, Notification
from ._endpoint import Endpoint, Route
from ._list import List
from ._region import Region
from ._request import Request
from ._span import Key, Span

__all__ = ["Address", "Agent", "Endpoint", "Key", "List", "Notification", "Region", "Request", "Route", "Span"]
