"""Tenants and keys in the database, beside those in the config file."""
