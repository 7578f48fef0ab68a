"""Checks the upstream, then serves the gateway until a signal ends it."""

import asyncio
import contextlib
import logging
import socket
import sys
from pathlib import Path
from typing import cast

import uvicorn

from prefixwall.errors import PrefixWallError
from prefixwall.gateway.address import Address
from prefixwall.gateway.app import Gateway
from prefixwall.gateway.kinds import UpstreamKind
from prefixwall.gateway.upstreams.choice import IsolationChooser
from prefixwall.logs import show_logs
from prefixwall.tenants.deployment import LiveDeployment

# Over the 60 s of common load balancers, so that they close idle connections first.
_KEEP_ALIVE_SECONDS = 75
# Under the 30 s after which Kubernetes kills a pod.
_DRAIN_SECONDS = 25

logger = logging.getLogger("prefixwall")


def prepare(upstream: str, kind: UpstreamKind, config: Path) -> uvicorn.Server:
    address, live = Address.parse(upstream), LiveDeployment(config)
    chooser = IsolationChooser(kind, address)
    asyncio.run(chooser.start(live.current))
    live.follow_database(has_cache=False)
    gateway = Gateway(live, chooser)
    gateway.announce(f"Gateway to {kind} at {address.root}: ")
    settings = uvicorn.Config(
        gateway,
        lifespan="on",
        ws="none",
        log_config=None,
        # It would log query strings, where a client may have put its key.
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    return uvicorn.Server(settings)


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise PrefixWallError(
            f"Cannot listen: {error.strerror}. Choose another --host or --port."
        ) from None
    # asyncio sets this only on sockets that it creates. Without it, each event of a stream can be
    # delayed by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def serve(upstream: str, kind: UpstreamKind, config: Path, host: str, port: int) -> None:
    show_logs()
    _allow_many_connections()
    server = prepare(upstream, kind, config)
    # Where the port is taken, commands must not go on waiting for this process.
    with contextlib.closing(cast(Gateway, server.config.app)), listen(host, port) as listener:
        logger.info("Listening on %s, port %d.", host, listener.getsockname()[1])
        server.run([listener])


def _allow_many_connections() -> None:
    """A stream takes two descriptors, and the usual soft limit is 1,024."""
    if sys.platform != "win32":
        import resource

        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
