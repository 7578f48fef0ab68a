"""A reverse proxy that isolates tenants on upstreams that cannot load the plugin."""
