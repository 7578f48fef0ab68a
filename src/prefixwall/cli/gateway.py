"""`prefixwall gateway`."""

from typing import Annotated

from typer import Option

from prefixwall.cli.options import DEFAULT_CONFIG, ConfigOption
from prefixwall.gateway.kinds import UpstreamKind


def gateway(
    upstream: Annotated[
        str, Option(metavar="URL", help="The server or API behind it, with or without /v1.")
    ],
    kind: Annotated[
        UpstreamKind,
        Option(case_sensitive=False, help="What the upstream is. `prefixwall serve` is vllm."),
    ] = UpstreamKind.VLLM,
    config: ConfigOption = DEFAULT_CONFIG,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on.")] = 8080,
) -> None:
    """Isolate tenants in front of an engine or hosted API that cannot load the plugin."""
    from prefixwall.gateway.server import serve

    serve(upstream, kind, config, host, port)
