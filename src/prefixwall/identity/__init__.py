"""Who is asking: the config, keys, principals and stamps."""
