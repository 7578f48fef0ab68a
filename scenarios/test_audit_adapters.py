"""The audit's check of adapters, and its account of the server, on each real engine."""

import pytest

from prefixwall.audit.runner import run_audit
from prefixwall.audit.settings import AuditSettings
from testbed.fixtures import OWN
from testbed.servers import SGLANG, VLLM
from testbed.simulated_endpoint import Transcript
from tests.engines.test_adapters import start

pytestmark = pytest.mark.engine(OWN)


@pytest.mark.parametrize("kind", [VLLM, SGLANG])
@pytest.mark.parametrize(
    ("protected", "verdict"), [(True, "no_leak_found"), (False, "leak")], ids=["plugin", "stock"]
)
def test_only_stock_shows_one_tenants_adapter_to_another(tmp_path, kind, protected, verdict):
    with start(kind, tmp_path, protected) as server:
        operator_key = server.admin.operator_key if protected else None
        options = {"only": ("adapters",), "prompt_tokens": 40, "operator_key": operator_key}
        report = run_audit(AuditSettings(server.url, *server.tenants(2), **options), Transcript())
        status = server.admin.status() if protected else {}

    (check,) = report.checks
    assert check.verdict == verdict, check.detail
    assert (report.server.engine, bool(report.server.engine_version)) == (kind, True)
    assert report.server.config_sha256 == status.get("config_sha256")
    assert report.server.accepted_risks == status.get("accepted_risks")
