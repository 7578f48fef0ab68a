"""Config files for tests that need no database."""

from prefixwall.config import editing
from prefixwall.config.keys import Role
from prefixwall.tenants.deployment import LiveDeployment


def add_keys(path, names, *more, **options):
    """Starts a missing config with no other setting, so that the tenants stay in the file."""
    if not path.exists():
        path.write_text('policy = "isolate"\n')
    return editing.add_keys(path, names, *more, **options)


def add_key(path, name, role=Role.TENANT, gateways=()):
    return add_keys(path, [name], role, gateways)[0]


def load_deployment(path):
    return LiveDeployment(path).current
