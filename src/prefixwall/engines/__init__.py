"""Engine adapters: the only code that imports vLLM."""

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
