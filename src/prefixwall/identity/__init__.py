"""Who is asking: the config, keys, principals and stamps."""

CONFIG_VARIABLE = "PREFIXWALL_CONFIG"
