"""A protected local server that can be given tenants and switched between policies as it runs."""

import time
from pathlib import Path
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from prefixwall.config.database import DEFAULT_DATABASE, database_url
from prefixwall.config.editing import add_key, add_keys, edit, set_keys
from prefixwall.config.initial import initial_config
from prefixwall.config.keys import Role
from prefixwall.config.reading import load_config
from prefixwall.config.reloading import text_sha256
from prefixwall.config.secret import load_secret
from prefixwall.errors import PrefixWallError
from prefixwall.suggestions.review import Review

CONFIG_NAME = "prefixwall.toml"
_APPLY_SECONDS = 120


class ManagedServer:
    """Adds its keys to the config in `folder`, or else to the one that `prefixwall init` writes.

    Its tenants are listed in the file. Set `url` once a server runs.
    """

    def __init__(self, folder: Path, tenants: int) -> None:
        self.url = ""
        self.config = folder / CONFIG_NAME
        if not self.config.exists():
            with initial_config(self.config, "isolate", DEFAULT_DATABASE):
                pass
        self.operator_key = add_key(self.config, "operator", Role.OPERATOR)
        self.tenant_keys = add_keys(self.config, [*map(self.tenant_name, range(tenants))])

    @staticmethod
    def tenant_name(number: int) -> str:
        return f"tenant-{number}"

    def name_of(self, key: str) -> str:
        return self.tenant_name(self.tenant_keys.index(key))

    def configure(self, **values: object) -> None:
        set_keys(self.config, **values)
        self.wait_for_config()

    def set_tenants(self, keys: list[str], **values: object) -> None:
        with edit(self.config) as (document, _):
            for key in keys:
                document["tenants"][self.name_of(key)].update(values)
        self.wait_for_config()

    def start_afresh(self, **values: object) -> None:
        """Configures the server, with an empty cache and a new ledger."""
        # No config change empties the ledger, but the end of a window does. So set a very short
        # window, and then restore it. `values` go with the short one, since an edit that tightens
        # an owner's rules stops `selective` sharing for the rest of its window.
        window = load_config(self.config).window
        self.configure(**{**values, "window": 1e-6, "theta": None})
        self.configure(**{"window": window, **values})
        self.purge()

    def wait_for_config(self) -> None:
        wanted = text_sha256(self.config.read_text("utf-8"))
        deadline = time.monotonic() + _APPLY_SECONDS
        while self.status()["config_sha256"] != wanted:
            if time.monotonic() > deadline:
                raise PrefixWallError("The server did not take up its new config.")
            time.sleep(0.1)

    def catalogue(self) -> Review:
        config = load_config(self.config)
        if (url := database_url(config.database, self.config)) is None:
            raise PrefixWallError(f"{self.config} names no database.")
        secret = load_secret(self.config, self.config.parent / config.secret_file)
        return Review.open(url, secret)

    def wait_for_catalogue(self) -> None:
        """Until the server has begun and ended a read of the database, so has every decision."""
        start = time.monotonic()
        while True:
            waited = time.monotonic() - start
            if self.metric("prefixwall_catalogue_age_seconds") < waited:
                return
            if waited > _APPLY_SECONDS:
                raise PrefixWallError("The server did not read its catalogue.")
            time.sleep(0.1)

    def status(self) -> Any:
        return self._operate("GET", "/prefixwall/status").json()

    def purge(self) -> None:
        self._operate("POST", "/prefixwall/purge")

    def metric(self, name: str, **labels: str) -> float:
        return sum_of_metric(self._operate("GET", "/metrics").text, name, **labels)

    def _operate(self, method: str, path: str) -> httpx.Response:
        headers = {"authorization": f"Bearer {self.operator_key}"}
        response = httpx.request(
            method, self.url + path, headers=headers, timeout=120, trust_env=False
        )
        return response.raise_for_status()


def sum_of_metric(text: str, name: str, **labels: str) -> float:
    return sum(
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )
