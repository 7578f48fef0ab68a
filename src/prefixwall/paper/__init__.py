"""The PrefixWall paper's `selective` policy and its Activator. Loaded only if they are chosen."""
