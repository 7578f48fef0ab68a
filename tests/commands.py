"""Runs the `prefixwall` command in this process, through its real entry point."""

import contextlib
import io
import sys
from typing import NamedTuple
from unittest import mock

from prefixwall.cli.main import main


class Result(NamedTuple):
    code: int
    out: str
    err: str


def prefixwall(*arguments, stdin=b""):
    out, err, code = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["prefixwall", *map(str, arguments)]),
        mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin))),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as ending:
            code = ending.code
    return Result(code, out.getvalue(), err.getvalue())
