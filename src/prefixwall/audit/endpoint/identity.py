"""Asks the server what it is, so that a report says what was audited."""

from prefixwall.audit.endpoint.client import Client
from prefixwall.audit.endpoint.failures import RejectedRequestError, RequestError
from prefixwall.audit.endpoint.replies import json_object
from prefixwall.audit.endpoint.routes import Json
from prefixwall.audit.reports.results import Server
from prefixwall.audit.settings import AuditSettings
from prefixwall.errors import PrefixWallError

MOST_REQUESTS = 4
# The engines that sign their model cards, and where each gives its version.
_VERSION_PATHS = {"vllm": "/version", "sglang": "/server_info", "llamacpp": None}
_MOST_RISKS = 40


def identify(client: Client, settings: AuditSettings) -> Server:
    def read(path: str | None) -> Json:
        try:
            return json_object(client.fetch("GET", path, settings.victim_key).text) if path else {}
        except RequestError:
            return {}

    def text(value: object) -> str | None:
        return client.quote(value) or None if isinstance(value, str) else None

    status = _status(client, settings.operator_key) if settings.operator_key else {}
    engine = text(status.get("engine")) or _signer(read("/v1/models").get("data"))
    version = status.get("engine_version") or read(_VERSION_PATHS.get(engine or "")).get("version")
    risks = status.get("accepted_risks")
    return Server(
        engine=engine,
        engine_version=text(version),
        policy=text(status.get("policy") or read("/prefixwall/sharing").get("policy")),
        config_sha256=text(status.get("config_sha256")),
        accepted_risks=[client.quote(str(name)) for name in risks[:_MOST_RISKS]]
        if isinstance(risks, list)
        else None,
    )


def _status(client: Client, key: str) -> Json:
    try:
        return json_object(client.fetch("GET", "/prefixwall/status", key).text)
    except RejectedRequestError as error:
        if error.deliberate:
            raise PrefixWallError(
                f"The server gives no status to the operator key ({error}). Only PrefixWall does."
            ) from None
        raise


def _signer(cards: object) -> str | None:
    listed = cards if isinstance(cards, list) else []
    owners = [card.get("owned_by") for card in listed if isinstance(card, dict)]
    return next((engine for engine in _VERSION_PATHS if engine in owners), None)
