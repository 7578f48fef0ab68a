"""PrefixWall closes the prefix-cache leak between tenants and keeps the reuse."""
