"""A fleet on loopback: replicas without kernels, a router from deploy/routers/, and the gateway."""

import contextlib
import json
import os
import subprocess
import sys
from copy import copy
from pathlib import Path

from prefixwall import SMALL_MODEL
from prefixwall.config.editing import set_keys
from prefixwall.config.keys import Role
from prefixwall.lab.local_server import free_port, local_server, serve_command
from prefixwall.lab.managed_server import ManagedServer
from testbed import environments
from testbed.configs import add_key, add_keys
from testbed.gateways import HTTP, wait_for
from testbed.routers import SMG_HEADER
from testbed.servers import ENV, NO_KERNELS, Server
from testbed.warm_start import WarmProcess

RECIPES = environments.ROOT / "deploy" / "routers"
ROUTERS = ("vllm-router", "smg", "haproxy")
_NO_KERNELS_FLAGS = (
    *("--no-async-scheduling", "--worker-cls=no_kernels_worker.NoKernelsWorker"),
    "--disable-hybrid-kv-cache-manager",
)


class Fleet(contextlib.ExitStack):
    """The gateway's config lists the tenants. The replicas have `init`'s, and the gateway's key."""

    def __init__(self, folder, tenants):
        super().__init__()
        self.folder, self.replicas, self.processes = folder, [], []
        (folder / "replicas").mkdir()
        self.admin = ManagedServer(folder / "replicas", 0)
        self.gateway_key = add_key(self.admin.config, "edge", Role.GATEWAY)
        (folder / "upstream.key").write_text(self.gateway_key)
        self.config = folder / "prefixwall.toml"
        self.keys = dict(zip(tenants, add_keys(self.config, tenants), strict=True))

    @property
    def urls(self):
        return [replica.url for replica in self.replicas]

    def start_replicas(self, count, flags, protected=True):
        config = self.admin.config if protected else None
        command = serve_command(SMALL_MODEL, [*flags, *_NO_KERNELS_FLAGS], config)
        for _ in range(count):
            log = self.folder / f"replica-{len(self.replicas)}.log"
            local = self.enter_context(
                local_server(command, log, ENV | NO_KERNELS, start_process=WarmProcess)
            )
            admin = copy(self.admin)
            admin.url = local.url
            self.replicas.append(Server(local.url, SMALL_MODEL, log, admin, HTTP))
            self.processes.append(local.process)

    def add_tenants_to_replicas(self, names):
        """Keys for tenants that do not come through the gateway."""
        keys = add_keys(self.admin.config, names)
        for replica in self.replicas:
            replica.admin.wait_for_config()
        return keys

    def router(self, name, *flags, env=None):
        """Runs a recipe as shipped. Of two flags with one name, the later counts."""
        log = self.folder / f"{name}-{free_port()}.log"
        if name == "haproxy":
            addresses = (url.removeprefix("http://") for url in self.urls)
            variables = {f"REPLICA_{n}": each for n, each in enumerate(addresses, 1)}
            command = ["haproxy", "-f", str(RECIPES / "haproxy.cfg")]
            return local_server(command, log, variables | (env or {}), start_process=_haproxy)
        if name == "smg":
            program, workers = environments.smg(), ["--discovery-file", self._smg_workers()]
        else:
            program, workers = environments.vllm_router(), ["--worker-urls", *self.urls]
        command = [
            str(RECIPES / f"{name}.sh"),
            *workers,
            f"--prometheus-port={free_port()}",
            *flags,
        ]
        path = {"PATH": f"{Path(program).parent}{os.pathsep}{os.environ['PATH']}"}
        return local_server(command, log, path)

    def _smg_workers(self):
        listed = json.loads((RECIPES / "smg-workers.json").read_text())
        # The recipe's spare entries must go, or smg would try to reach their hosts.
        listed["workers"] = [
            worker | {"url": url, "model_id": SMALL_MODEL}
            for worker, url in zip(listed["workers"], self.urls, strict=False)
        ]
        (self.folder / "smg-workers.json").write_text(json.dumps(listed))
        return str(self.folder / "smg-workers.json")

    @contextlib.contextmanager
    def gateway(self, router_name, routing="conversation", env=None):
        """Yields the gateway's URL, with that router behind it."""
        upstream = {"key_file": "upstream.key", "routing": routing}
        if router_name == "smg":
            upstream["routing_header"] = SMG_HEADER
        set_keys(self.config, upstream=upstream)
        if routing == "prefix":
            database, secret = "sqlite:///replicas/prefixwall.db", "replicas/prefixwall.secret"
            set_keys(self.config, database=database, secret_file=secret)
        with self.router(router_name, env=env) as router:
            if router_name == "smg":
                wait_for(lambda: _healthy_smg_workers(router.url) == len(self.replicas))
            command = [sys.executable, "-m", "prefixwall", "gateway", "--upstream", router.url]
            log = self.folder / "gateway.log"
            with local_server([*command, "--config", str(self.config)], log) as gateway:
                yield gateway.url


def _haproxy(command, env, **options):
    """It takes its address from the recipe's variable, and not from --host and --port."""
    *command, _, host, _, port = command
    return subprocess.Popen(command, env=env | {"ROUTER_ADDRESS": f"{host}:{port}"}, **options)


def _healthy_smg_workers(url):
    return sum(each["is_healthy"] for each in HTTP.get(f"{url}/workers").json()["workers"])
