"""Adapters of tenants in the database."""

from prefixwall.config.reading import load_config
from prefixwall.tenants.unused_adapters import describe_unused


def may_use(site, tenant, adapter):
    directory = site.live.current.directory
    return directory.may_use(directory.listed(tenant), adapter)


def test_a_stored_tenant_keeps_an_adapter_from_a_later_namesake_of_its_folder(new_site):
    site = new_site()
    site.add("acme", "--adapter", "meta/sql")
    site.add("meta")
    assert [may_use(site, name, "meta/sql") for name in ("acme", "meta")] == [True, False]
    unused = describe_unused(load_config(site.path), site.path, ["meta/sql", "meta/x", "acme/x"])
    assert unused.startswith("No tenant can use 'acme/x'. ")

    site.add("acme", "--adapter", "{tenant}/*")
    assert [may_use(site, name, "meta/sql") for name in ("acme", "meta")] == [False, True]


def test_a_sign_up_does_not_inherit_the_adapters_of_a_removed_tenant(new_site):
    site = new_site()
    with site.changing() as registry:
        registry.create("acme", {})
    assert may_use(site, "acme", "acme/sql")
    with site.changing() as registry:
        registry.remove("acme")
        registry.create("acme", {})
    assert not may_use(site, "acme", "acme/sql")


def test_a_sign_up_does_not_take_the_adapters_of_a_gateways_tenant(new_site):
    site = new_site(gateways=["proxy"])
    with site.changing() as registry:
        registry.create("acme", {"gateways": ()})
    assert not may_use(site, "acme", "acme/sql")
