"""`prefixwall tenants set`, and the flags for a tenant's rules, which `keys add` takes too."""

from enum import StrEnum
from typing import Annotated, Any

import typer

from prefixwall.cli.options import DEFAULT_CONFIG, ConfigOption
from prefixwall.cli.stored import confirming_edit, open_registry, require_confirmation
from prefixwall.config.additions import check_group
from prefixwall.config.editing import require_fit, set_rules
from prefixwall.config.keys import Role
from prefixwall.config.reading import load_config
from prefixwall.config.schema import Config, Tenant
from prefixwall.errors import PrefixWallError

app = typer.Typer(no_args_is_help=True, help="Change a tenant's rules.")


class SharingChoice(StrEnum):
    FULL = "full"
    READ = "read"
    NONE = "none"


class ScopeChoice(StrEnum):
    TENANT = "tenant"
    USER = "user"
    POOLED = "pooled"
    REQUEST = "request"


class Rule(StrEnum):
    GATEWAYS = "gateways"
    SHARING = "sharing"
    SCOPE = "scope"
    GROUP = "group"
    ADAPTERS = "adapters"


GatewaysOption = Annotated[
    list[str] | None,
    typer.Option("--gateway", help="Only this gateway may act as the tenant. Repeatable."),
]
SharingOption = Annotated[
    SharingChoice | None,
    typer.Option(case_sensitive=False, help="full is trusted; none uses nothing shared."),
]
ScopeOption = Annotated[
    ScopeChoice | None, typer.Option(case_sensitive=False, help="Who has one cache.")
]
GroupOption = Annotated[
    str | None, typer.Option(help="Tenants of one group have one cache, and count once.")
]
AdaptersOption = Annotated[
    list[str] | None,
    typer.Option(
        "--adapter",
        metavar="PATTERN",
        help="The adapters that it may use, in place of those it has. Repeatable.",
    ),
]


def given_rules(**flags: object) -> dict[str, Any]:
    rules = {rule: value for rule, value in flags.items() if value not in (None, [])}
    check_group(rules)
    return rules


def described(tenant: Tenant, config: Config) -> str:
    text = f'It has sharing = "{tenant.sharing}" and scope = "{tenant.scope}".'
    if tenant.adapters is not None:
        text += f" Its adapters: {', '.join(tenant.adapters) or 'none'}."
    if tenant.group:
        text += f" It is in group {tenant.group}."
    if config.gateways:
        reached = ", ".join(filter(tenant.is_reached_through, config.gateways))
        text += f" Gateways that may act as it: {reached or 'none; name them with --gateway'}."
    return text


@app.command("set")
def set_tenant(
    name: Annotated[str, typer.Argument(help="The tenant.")],
    gateways: GatewaysOption = None,
    sharing: SharingOption = None,
    scope: ScopeOption = None,
    group: GroupOption = None,
    adapters: AdaptersOption = None,
    clear: Annotated[
        list[Rule] | None,
        typer.Option(case_sensitive=False, help="Put this rule back to its default. Repeatable."),
    ] = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Change the rules that are given, and wait for the replicas. Its keys stay as they are."""
    rules = given_rules(
        gateways=gateways, sharing=sharing, scope=scope, group=group, adapters=adapters
    )
    if both := rules.keys() & (clear or []):
        raise PrefixWallError(f"{min(both)} is both set and cleared. Choose one.")
    rules |= {rule.value: None for rule in clear or []}
    if not rules:
        raise PrefixWallError("Name a rule to change. See `prefixwall tenants set --help`.")
    loaded = load_config(config)
    require_fit(loaded, Role.TENANT, rules)
    if name in loaded.tenants:
        if group:
            with open_registry(config, loaded) as registry:
                if registry:
                    registry.require_no_members({group})
        with confirming_edit(config, loaded, is_in_file=True):
            set_rules(config, name, rules)
        written = load_config(config)
        notes = [f"Changed tenant {name} in {config}. {described(written.tenants[name], written)}"]
        typer.echo("\n".join(notes + [f"Warning: {each}" for each in written.warnings()]), err=True)
        return
    with open_registry(config, loaded) as registry:
        if registry is None or registry.find(name) is None:
            raise PrefixWallError(
                f"No tenant is named {name!r}. See `prefixwall keys list`. One that only a gateway "
                "or a token names has the rules of [defaults] or of its issuer."
            )
        table = registry.change(name, rules).table
        require_confirmation(registry, f"Changed tenant {name}. {described(table, loaded)}")
