"""The routes by which a service manages tenants and their own entries, described in OpenAPI."""

import contextlib
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from pydantic import BaseModel, Field
from sqlalchemy import ColumnElement, Row
from starlette.exceptions import HTTPException

from prefixwall.approvals.bodies import texts_of
from prefixwall.approvals.catalogue import Catalogue
from prefixwall.approvals.decisions import MAX_TENANT_ENTRIES, CatalogueFullError
from prefixwall.approvals.text import Text
from prefixwall.config.editing import require_fit
from prefixwall.config.keys import Role, digest, key_id, new_key
from prefixwall.config.publications import Publication
from prefixwall.config.schema import (
    AdapterPatterns,
    AnyCase,
    CacheScope,
    ClientSalt,
    ConfigTable,
    Name,
    Share,
)
from prefixwall.errors import PrefixWallError
from prefixwall.http.fleet_routes import database_of
from prefixwall.http.refusals import RefusedError
from prefixwall.http.tenant_entries import TenantEntries, unmeasured
from prefixwall.store.changes import storable
from prefixwall.store.database import DatabaseError
from prefixwall.store.presence import Confirmations, confirm_latest, running_replicas
from prefixwall.store.tables import entries
from prefixwall.suggestions.forgetting import Receipt, checked_name, forget_everywhere, forget_here
from prefixwall.tenants.stored.registry import ConflictError, NotFoundError, TenantRegistry
from prefixwall.tenants.stored.rows import StoredTenant

Sharing = Annotated[Literal["full", "read", "none"], AnyCase]
# The default of a field that may be left out, but may not be null.
_LEFT_OUT: Any = None


class Rules(ConfigTable):
    """As in a tenant's table in the config. What is left out stays as it is."""

    scope: CacheScope = _LEFT_OUT
    sharing: Sharing = _LEFT_OUT
    share: Share | None = None
    client_salt: ClientSalt | None = None
    adapters: AdapterPatterns | None = Field(
        None, description="Patterns for the adapters that it may use. null means `[defaults]`."
    )
    group: Name | None = None
    gateways: tuple[Name, ...] | None = Field(
        None, description="The gateways that may act as this tenant. null means all of them."
    )


class NewTenant(Rules):
    """What is left out comes from `[defaults]`. Unless told otherwise, it is not trusted, and
    cannot be named by a gateway."""

    name: Name


class Tenant(Rules):
    name: str
    key_ids: list[str]


class Change(BaseModel):
    action: str
    by: str
    time: datetime


class TenantWithHistory(Tenant):
    changes: list[Change] = Field(description="The latest 50, newest first.")


class Page(BaseModel):
    tenants: list[Tenant]
    next: str | None = Field(description="Pass this as `after` for the next page.")


class Outcome(BaseModel):
    confirmed: int = Field(description="How many running servers and gateways have the change.")
    unconfirmed: list[str] = Field(description="Those that have not said so; the status is 202.")


class TenantOutcome(Outcome):
    tenant: Tenant


class KeyOutcome(TenantOutcome):
    key: str = Field(description="It cannot be shown again.")
    key_id: str


class RevokeOutcome(Outcome):
    revoked: int


class Prompt(ConfigTable):
    request: dict[str, Any] = Field(description="A request body, as for `prefixwall publish`.")


class NewEntry(Prompt):
    name: str | None = Field(None, max_length=128, description="null leaves it as it is.")
    pin: bool | None = Field(None, description="Keeps it cached. null leaves it as it is.")


class Entry(BaseModel):
    id: str
    name: str | None
    tokens: int | None = Field(description="In whole blocks. null until a server has counted them.")
    stopped: str | None = Field(description="Why it has stopped matching.")
    last_matched: datetime | None


class Entries(BaseModel):
    tenant: str
    listed: bool = Field(description="If not, only a gateway or a token can give that name.")
    entries: list[Entry]


class AddOutcome(Entries, Outcome):
    pass


class RemoveOutcome(Outcome):
    tenant: str
    removed: list[str]
    kept_tokens: int = Field(description="Its other entries may keep this many of them shared.")


class Problem(BaseModel):
    message: str
    code: str


class Refusal(BaseModel):
    error: Problem


def _registry(request: Request) -> Iterator[TenantRegistry]:
    directory = request.state.directory
    with _refusing():
        yield TenantRegistry(database_of(directory), directory.config, request.state.by)


def _own_entries(name: str, request: Request) -> Iterator[TenantEntries]:
    state = request.state
    with _refusing():
        if state.replica is None:
            catalogue = Catalogue.open_in(database_of(state.directory), state.directory.secret)
        elif view := state.replica.view:
            catalogue = view.catalogue
        else:
            raise RefusedError(503, "database_failed", "The catalogue cannot be read. See the log.")
        yield TenantEntries(catalogue, name, state.by)


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except NotFoundError as error:
        raise RefusedError(404, "not_found", str(error)) from None
    except ConflictError as error:
        raise RefusedError(409, "conflict", str(error)) from None
    except CatalogueFullError as error:
        raise RefusedError(409, "over_limit", str(error)) from None
    except DatabaseError as error:
        raise RefusedError(503, "database_failed", str(error)) from None
    except PrefixWallError as error:
        raise RefusedError(400, "invalid_value", str(error)) from None


Registry = Annotated[TenantRegistry, Depends(_registry)]
Own = Annotated[TenantEntries, Depends(_own_entries)]
_UNCONFIRMED = "The change is stored, but some replicas have not confirmed it."
routes = APIRouter(
    prefix="/prefixwall/tenants",
    # Only for the description: the operator's key has been checked already.
    dependencies=[Depends(HTTPBearer(scheme_name="OperatorKey", auto_error=False))],
    responses={"4XX": {"model": Refusal}, "5XX": {"model": Refusal}},
)


def _or_unconfirmed(model: type[Outcome | Receipt]) -> dict[int | str, dict[str, Any]]:
    return {202: {"model": model, "description": _UNCONFIRMED}}


@routes.post("", status_code=201, responses=_or_unconfirmed(KeyOutcome))
def create_tenant(new: NewTenant, registry: Registry, response: Response) -> KeyOutcome:
    """Creates a tenant with one key. A name that is taken gets 409."""
    # An account that anyone can make must not be trusted, or take a gateway's tenant's name.
    rules = registry.config.defaults.model_dump() | {"gateways": (), "adapters": None}
    if rules["sharing"] == "full":
        rules["sharing"] = "read"
    row, key = registry.create(new.name, rules | _given(new, registry))
    return _with_key(row, key, registry, response)


@routes.get("")
def list_tenants(
    registry: Registry,
    after: Annotated[Name | None, Query()] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> Page:
    """The tenants in the database, by name."""
    rows = registry.page(after or "", limit)
    last = rows[-1].name if len(rows) == limit else None
    return Page(tenants=[Tenant(**_fields(row)) for row in rows], next=last)


@routes.get("/{name}")
def get_tenant(name: str, registry: Registry) -> TenantWithHistory:
    if (row := registry.find(name)) is None:
        raise NotFoundError("The database has no tenant of that name.")
    changes = [
        Change(action=each.action, by=each.changed_by, time=datetime.fromtimestamp(each.time, UTC))
        for each in registry.history(name)
    ]
    return TenantWithHistory(**_fields(row), changes=changes)


@routes.patch("/{name}", responses=_or_unconfirmed(TenantOutcome))
def change_tenant(name: str, rules: Rules, registry: Registry, response: Response) -> TenantOutcome:
    row = registry.change(name, _given(rules, registry))
    return TenantOutcome(tenant=Tenant(**_fields(row)), **_outcome(registry, response))


@routes.delete("/{name}", responses=_or_unconfirmed(Outcome))
def remove_tenant(name: str, registry: Registry, response: Response) -> Outcome:
    """Revokes its keys and frees its name. A later tenant of that name inherits nothing."""
    registry.remove(name)
    return Outcome(**_outcome(registry, response))


@routes.post("/{name:path}/rotate", responses=_or_unconfirmed(Outcome))
def rotate_tenant(name: str, registry: Registry, response: Response) -> Outcome:
    """Cuts it off from all that it has cached or stored. Its keys stay valid.

    This also works for a tenant that only a gateway or a token names.
    """
    registry.rotate(name)
    return Outcome(**_outcome(registry, response))


@routes.post("/{name:path}/forget", responses=_or_unconfirmed(Receipt))
def forget_tenant(name: str, request: Request, response: Response) -> Receipt:
    """Revokes its keys, and removes what it has cached or stored. It waits up to a minute.

    It cannot edit the config file, so a tenant that has keys there gets 409. Check `is_known`: the
    name may be one that only a gateway or a token gives, so any is taken.
    """
    state, directory = request.state, request.state.directory
    config, secret = directory.config, directory.secret
    with _refusing():
        name = checked_name(name)
        if name in config.tenants and config.tenants[name].keys:
            raise ConflictError(f"The config file has keys of {name!r}. Use `prefixwall forget`.")
        if directory.stored or state.orders is None:
            registry = TenantRegistry(database_of(directory), config, state.by)
            receipt = forget_everywhere(registry, secret, name)
        elif state.replica and not state.replica.view:
            raise RefusedError(503, "database_failed", "The catalogue cannot be read. See the log.")
        else:
            temporary = state.replica and state.replica.view.catalogue
            receipt = forget_here(state.orders, config, secret, temporary, name)
    if not receipt.is_complete:
        response.status_code = 202
    return receipt


@routes.post("/{name}/keys", status_code=201, responses=_or_unconfirmed(KeyOutcome))
def add_key(name: str, registry: Registry, response: Response) -> KeyOutcome:
    key = new_key()
    return _with_key(registry.add_key(name, digest(key), {}), key, registry, response)


@routes.delete("/{name}/keys", responses=_or_unconfirmed(RevokeOutcome))
def revoke_all_keys(name: str, registry: Registry, response: Response) -> RevokeOutcome:
    return RevokeOutcome(revoked=registry.revoke(name, None), **_outcome(registry, response))


@routes.delete("/{name}/keys/{key_id}", responses=_or_unconfirmed(RevokeOutcome))
def revoke_key(name: str, key_id: str, registry: Registry, response: Response) -> RevokeOutcome:
    return RevokeOutcome(revoked=registry.revoke(name, key_id), **_outcome(registry, response))


@routes.get("/{name:path}/entries")
def list_entries(own: Own, request: Request) -> Entries:
    """The texts that only this tenant's users share. The texts themselves are not returned.

    The name may also be NAME~GATEWAY or ISSUER#CLAIM, percent-encoded.
    """
    return Entries(**_entries(own, own.rows(), request))


@routes.post("/{name:path}/entries", status_code=201, responses=_or_unconfirmed(AddOutcome))
def add_entry(new: NewEntry, own: Own, request: Request, response: Response) -> AddOutcome:
    """Answered once a server has rendered it. A publisher's key will do too."""
    texts, database = _texts(new), own.catalogue.database
    if not (request.state.replica or any(each.has_cache for each in running_replicas(database))):
        raise unmeasured()
    added = _entries(own, own.add(texts, new.name, new.pin), request)
    return AddOutcome(**added, **_confirmed(confirm_latest(database), response))


@routes.delete("/{name:path}/entries/{id}", responses=_or_unconfirmed(RemoveOutcome))
def remove_entry(id: str, own: Own, request: Request, response: Response) -> RemoveOutcome:
    """Withdraws it, and deletes its text."""
    return _removed(own, entries.c.id == storable(id), request, response)


@routes.post("/{name:path}/entries/withdraw", responses=_or_unconfirmed(RemoveOutcome))
def remove_entry_by_text(
    prompt: Prompt, own: Own, request: Request, response: Response
) -> RemoveOutcome:
    """A publisher's key will do too."""
    return _removed(own, own.having(_texts(prompt)), request, response)


def _texts(prompt: Prompt) -> list[Text]:
    if not (texts := texts_of(Publication(Path(), prompt.request).route, prompt.request)):
        raise PrefixWallError("body.request: it does not begin with text.")
    if len(texts) > MAX_TENANT_ENTRIES:
        raise PrefixWallError(f"body.request: it has more than {MAX_TENANT_ENTRIES} prompts.")
    return texts


def _entries(own: TenantEntries, rows: Sequence[Row[Any]], request: Request) -> dict[str, Any]:
    stopped = own.stopped()
    return {
        "tenant": own.tenant,
        "listed": request.state.directory.listed(own.tenant) is not None,
        "entries": [Entry(**row._asdict(), stopped=stopped.get(row.id)) for row in rows],
    }


def _removed(
    own: TenantEntries, which: ColumnElement[bool], request: Request, response: Response
) -> RemoveOutcome:
    changes = own.remove(which)
    if replica := request.state.replica:
        # A temporary database lists no replicas to wait for.
        replica.follower.refresh()
    # Also if nothing has changed, since this may be the retry of an unconfirmed one.
    outcome = _confirmed(confirm_latest(own.catalogue.database), response)
    if not (changes or outcome["unconfirmed"]):
        raise NotFoundError("This tenant has no such entry.")
    ids = [each.id for each in changes]
    kept = (
        each.tokens if set(each.overlaps) - set(ids) else each.public_tokens for each in changes
    )
    return RemoveOutcome(
        tenant=own.tenant, removed=ids, kept_tokens=max(kept, default=0), **outcome
    )


def _given(rules: Rules, registry: TenantRegistry) -> dict[str, Any]:
    require_fit(registry.config, Role.TENANT, {"gateways": rules.gateways})
    return rules.model_dump(exclude_unset=True, exclude={"name"})


def _fields(row: StoredTenant) -> dict[str, Any]:
    rules = row.table.model_dump(exclude={"id", "keys"})
    return {"name": row.name, "key_ids": list(map(key_id, row.keys)), **rules}


def _outcome(registry: TenantRegistry, response: Response) -> dict[str, Any]:
    return _confirmed(registry.confirm(), response)


def _confirmed(confirmations: Confirmations, response: Response) -> dict[str, Any]:
    confirmed, missing, _ = confirmations
    if missing:
        response.status_code = 202
    return {"confirmed": confirmed, "unconfirmed": missing}


def _with_key(
    row: StoredTenant, key: str, registry: TenantRegistry, response: Response
) -> KeyOutcome:
    response.headers["cache-control"] = "no-store"
    tenant, outcome = Tenant(**_fields(row)), _outcome(registry, response)
    return KeyOutcome(tenant=tenant, key=key, key_id=key_id(digest(key)), **outcome)


def _refuse(request: Request, error: Exception) -> Any:
    """Every refusal has the shape of PrefixWall's others, and none quotes a value."""
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        place = ".".join(part for part in first["loc"] if isinstance(part, str))
        problem = first["msg"].removeprefix("Value error, ")
        error = RefusedError(400, "invalid_value", f"{place}: {problem}.")
    elif isinstance(error, HTTPException):
        message = f"{error.detail}. See /prefixwall/openapi.json."
        error = RefusedError(error.status_code, "invalid_request", message)
    assert isinstance(error, RefusedError)
    return error.send


app = FastAPI(
    title="PrefixWall tenants",
    version="1",
    description="Each change is answered once every running server and gateway has it.",
    openapi_url="/prefixwall/openapi.json",
    docs_url=None,
    redoc_url=None,
    redirect_slashes=False,
    generate_unique_id_function=lambda route: route.name,
    exception_handlers=dict.fromkeys(
        (RequestValidationError, HTTPException, RefusedError), _refuse
    ),
)
app.include_router(routes)
