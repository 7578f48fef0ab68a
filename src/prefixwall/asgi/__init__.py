"""The HTTP side: authentication, route access and request bodies."""
