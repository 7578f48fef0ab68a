"""The catalogue as the operator reads it. Tenants wrote much of it, so all of it stays text."""
