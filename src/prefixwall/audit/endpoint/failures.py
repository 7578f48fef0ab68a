"""The ways in which a request can yield no measurement."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class RequestError(Exception):
    """One request failed, so the check that sent it cannot pass."""


class RejectedRequestError(RequestError):
    """The server answered with an error status."""

    def __init__(self, status: int, message: str, body: str) -> None:
        super().__init__(message)
        self.status = status
        # As the server sent it, so not fit to show.
        self.body = body

    @property
    def may_be_too_long(self) -> bool:
        return self.status in {400, 413, 422}

    @property
    def deliberate(self) -> bool:
        """Whether the server chose to say no, as opposed to failing or redirecting."""
        return self.status in {400, 401, 403, 404, 405, 410, 422, 501}


class StopError(Exception):
    """The audit may send nothing more: its budget is spent, or the server asks it to stay away."""


def unless_refused(request: Callable[[], T]) -> T | None:
    """None if the server deliberately refuses. Other errors prove nothing, and are raised."""
    try:
        return request()
    except RejectedRequestError as error:
        if error.deliberate:
            return None
        raise
