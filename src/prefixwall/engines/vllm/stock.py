"""`vllm serve`, in two steps, so that its parsed flags can be checked in between.

Both go through vLLM's own entry point, since the helpers behind it move between releases. Run as
a module, this file serves with no protection: the baseline of the benchmarks.
"""

import sys
from argparse import Namespace
from collections.abc import Sequence
from importlib import metadata
from unittest.mock import patch

from prefixwall.errors import PrefixWallError


def parse(arguments: Sequence[str]) -> Namespace:
    if "--omni" in arguments:
        raise PrefixWallError("--omni hands over to another server, which is not protected.")

    import vllm
    from vllm.entrypoints.cli.main import main
    from vllm.entrypoints.cli.serve import ServeSubcommand

    parsed: list[Namespace] = []
    installed = metadata.version

    def version(name: str) -> str:
        # vLLM looks itself up by distribution name, which fails on builds that go by another.
        return str(vllm.__version__) if name == "vllm" else installed(name)

    with (
        patch.object(sys, "argv", ["vllm", "serve", *arguments]),
        patch.object(metadata, "version", version),
        patch.object(ServeSubcommand, "cmd", staticmethod(parsed.append)),
    ):
        main()
    parsed[0].dispatch_function = ServeSubcommand.cmd
    return parsed[0]


def assume_a_platform() -> None:
    """Lets a CUDA build parse flags on a machine without a GPU."""
    from vllm import platforms
    from vllm.platforms.cpu import CpuPlatform

    if platforms.current_platform.is_unspecified():
        platforms.current_platform = CpuPlatform()


def run(args: Namespace) -> None:
    args.dispatch_function(args)


if __name__ == "__main__":
    run(parse(sys.argv[1:]))
