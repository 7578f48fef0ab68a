"""Prints how many bytes each compilation adds to xgrammar's cache. It changes no caching.

A grammar that is found there adds none, and one whose rules are found there adds fewer.
"""

import functools


@functools.cache
def register():
    from xgrammar import GrammarCompiler

    for name in ("compile_json_schema", "compile_structural_tag"):
        setattr(GrammarCompiler, name, _logged(getattr(GrammarCompiler, name)))


def _logged(stock):
    def compile_and_log(compiler, *args, **kwargs):
        before = compiler.get_cache_size_bytes()
        compiled = stock(compiler, *args, **kwargs)
        print(f"xgrammar added {compiler.get_cache_size_bytes() - before} bytes", flush=True)
        return compiled

    return compile_and_log
