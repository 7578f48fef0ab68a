"""Tests an LLM endpoint for prompt-cache leaks between tenants, from the outside."""
