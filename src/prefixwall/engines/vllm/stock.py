"""`vllm serve`, called through its own parser and command.

The `vllm` executable looks itself up by distribution name, which fails on builds that go by
another. Run as a module, this file serves with no protection: the baseline of demos and benchmarks.
"""

import sys
from argparse import Namespace
from collections.abc import Sequence


def parse(arguments: Sequence[str]) -> Namespace:
    from vllm import logger
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.serve.utils.api_utils import cli_env_setup
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    cli_env_setup()
    parser = FlexibleArgumentParser(prog="prefixwall")
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    args: Namespace = parser.parse_args(["serve", *arguments])
    logger.configure_logging_from_args(args)
    return args


def assume_a_platform() -> None:
    """Lets a CUDA build parse flags on a machine without a GPU."""
    from vllm import platforms
    from vllm.platforms.cpu import CpuPlatform

    if platforms.current_platform.is_unspecified():
        platforms.current_platform = CpuPlatform()


def run(args: Namespace) -> None:
    from vllm.entrypoints.cli.serve import ServeSubcommand

    command = ServeSubcommand()
    command.validate(args)
    command.cmd(args)


if __name__ == "__main__":
    run(parse(sys.argv[1:]))
