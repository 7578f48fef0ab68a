"""Engine adapters: the only code that imports vLLM."""
