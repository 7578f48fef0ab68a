"""With this folder on the path, an official vLLM wheel serves without a GPU.

The HTTP server, engine, scheduler and cache are vLLM's own. Only the model is missing.
"""


def platform():
    return "no_kernels_platform.NoKernelsPlatform"
