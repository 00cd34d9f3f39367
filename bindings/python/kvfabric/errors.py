"""The exceptions. Each message names the cause."""


class Error(Exception):
    """The base of them all."""


class ArgumentError(Error, ValueError):
    """An argument or a setting cannot work."""


class TensorError(ArgumentError):
    """A tensor is read-only or freed, or has a shape, strides, a dtype or a device that cannot work."""


class PageError(ArgumentError):
    """A page id is out of range, or in use by another hand-off."""


class MismatchError(Error):
    """The two sides, or the ranks of one, disagree."""


class PeerError(Error, ConnectionError):
    """A peer cannot be reached, or is gone."""


class DeadlineError(Error):
    """The hand-off's own time-out passed. A `wait` that runs out of time raises `TimeoutError` instead."""


class AbortedError(Error):
    """One of the sides gave the hand-off up."""


class ResourceError(Error):
    """Memory, a GPU or a limit has run out."""


class MissError(Error):
    """A block is in no store, or its store did not give or take it in time. Compute it, or go on without."""


class ClosedError(Error):
    """The fabric is closed, or belongs to the process that forked this one."""
