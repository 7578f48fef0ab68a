"""The ways in which a request can yield no measurement."""


class RequestError(Exception):
    """One request failed, so the check that sent it cannot pass."""


class RefusedError(RequestError):
    """The server answered with an error status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def deliberate(self) -> bool:
        """Whether the server chose to say no, as opposed to failing or redirecting."""
        return self.status in {400, 401, 403, 404, 405, 410, 422, 501}


class StopError(Exception):
    """The audit may send nothing more: its budget is spent, or the server asks it to stay away."""
