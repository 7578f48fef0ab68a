"""Which cached blocks go, and which stay. Nothing here changes who can hit a block."""
