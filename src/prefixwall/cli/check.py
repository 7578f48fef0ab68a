"""`prefixwall check`."""

import typer

from prefixwall.cli.serve import (
    ConfigsOption,
    Engine,
    EngineOption,
    SaltOnlyOption,
    refuse_salt_only,
    sort_configs,
)


def check(
    context: typer.Context,
    configs: ConfigsOption = None,
    salt_only: SaltOnlyOption = False,
    engine: EngineOption = Engine.VLLM,
) -> None:
    """List what a config and a command line protect.

    Takes the arguments of `serve`, or a whole `vllm serve` or `sglang serve` command line.
    Exits with 1 if the server would refuse to start, or would run without PrefixWall.
    """
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from prefixwall.engines.findings import Status
    from prefixwall.engines.sglang import check as sglang_check
    from prefixwall.engines.vllm import check as vllm_check

    config, arguments = sort_configs(configs, context.args)
    if engine is Engine.SGLANG or sglang_check.after_own_command(arguments) is not None:
        refuse_salt_only(salt_only)
        findings = sglang_check.review(config, arguments)
    else:
        findings = vllm_check.review(config, arguments, salt_only)
    colours = {Status.PROTECTED: "green", Status.EXPOSED: "yellow", Status.REFUSED: "bold red"}
    table = Table("Status", "What", "Why", box=None)
    for status, colour in colours.items():
        for finding in findings:
            if finding.status is status:
                table.add_row(Text(status, colour), Text(finding.subject), Text(finding.text))
    Console().print(table)
    if any(finding.status is Status.REFUSED for finding in findings):
        raise typer.Exit(1)
