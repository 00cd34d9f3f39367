"""Moves paged KV-cache blocks from LLM prefill workers to decode workers, each layer while the next is computed.

A `Fabric` joins your own cache tensors to its `Peer`s. Both sides of a hand-off name the same id, in either order. The
sender releases layers through a `Sending` and commits. The receiver may read its pages once its `Pending` has ended.

A model that keeps more than K and V of one shape describes its cache as `Group`s of `Plane`s. A `Store` saves
blocks that the cache will evict, and loads them again.
"""

from ._cache import Group, Plane, Stripe, Table
from ._completions import Completions
from ._counter import Counter, Mark, Step
from ._fabric import Fabric
from ._native import VERSION, Keys
from ._peer import Layout, Peer, Rail
from ._pending import Pending, Report, Sending
from ._regions import Fence, Region, Segment
from ._store import Found, Loaded, Store, StoreStatus
from ._tensors import allocate
from .errors import (
    AbortedError,
    ArgumentError,
    ClosedError,
    DeadlineError,
    Error,
    MismatchError,
    MissError,
    PageError,
    PeerError,
    ResourceError,
    TensorError,
)

__version__: str = VERSION
__all__ = [
    "AbortedError",
    "ArgumentError",
    "ClosedError",
    "Completions",
    "Counter",
    "DeadlineError",
    "Error",
    "Fabric",
    "Fence",
    "Found",
    "Group",
    "Keys",
    "Layout",
    "Loaded",
    "Mark",
    "MismatchError",
    "MissError",
    "PageError",
    "Peer",
    "PeerError",
    "Pending",
    "Plane",
    "Rail",
    "Region",
    "Report",
    "ResourceError",
    "Segment",
    "Sending",
    "Step",
    "Store",
    "StoreStatus",
    "Stripe",
    "Table",
    "TensorError",
    "allocate",
]
