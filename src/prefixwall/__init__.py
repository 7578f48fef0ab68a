"""PrefixWall closes the prefix-cache leak between tenants and keeps the reuse.

The only public Python name is `prefixwall.middleware.PrefixWall`.
"""
