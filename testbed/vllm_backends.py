"""Asks each of vLLM's grammar caches who gets a hit, on stock and then with our hooks.

Run it with the Python of any release. It starts no server, and its last line is JSON: for each
cache, whether a scope's repeat hits, and whether another scope's guess does.
"""

import functools
import importlib
import importlib.util
import json
import sys
from types import SimpleNamespace

from transformers import AutoTokenizer
from vllm.v1.structured_output.backend_types import StructuredOutputOptions as Kind

from prefixwall.engines.grammars import call_in
from prefixwall.engines.vllm import grammars

CONFIG = SimpleNamespace(
    structured_outputs_config=SimpleNamespace(
        disable_any_whitespace=False, disable_additional_properties=False
    ),
    model_config=None,
    speculative_config=None,
)
SCHEMA = json.dumps({"type": "string", "pattern": "sec[r]et"})
TAG = json.dumps(
    {"type": "structural_tag", "format": {"type": "json_schema", "json_schema": {"const": 1}}}
)


def hits(work):
    """`work` returns what it got from the cache, which is the same object on a hit."""
    first, again, other = (call_in(scope, work) for scope in "aab")
    return [again is first, other is first]


def backend(tokenizer, name, class_name):
    module = importlib.import_module(f"vllm.v1.structured_output.backend_{name}")
    return getattr(module, class_name)(CONFIG, tokenizer, len(tokenizer))


def spy(owner, name, seen):
    """Appends the object that a method is called on."""
    stock = getattr(owner, name)

    def method(self, *args, **kwargs):
        seen.append(self)
        return stock(self, *args, **kwargs)

    setattr(owner, name, method)


def xgrammar_hits(tokenizer):
    from xgrammar import GrammarCompiler

    compilers, xgrammar = [], backend(tokenizer, "xgrammar", "XgrammarBackend")
    for name in ("compile_json_schema", "compile_regex", "compile_structural_tag", "compile_lark"):
        spy(GrammarCompiler, name, compilers)

    def compiler_of(kind, text):
        xgrammar.compile_grammar(kind, text)
        return compilers[-1]

    kinds = {Kind.JSON: SCHEMA, Kind.REGEX: "a+b", Kind.STRUCTURAL_TAG: TAG}
    for kind, text in {**kinds, Kind.GRAMMAR: 'start: "a"'}.items():
        yield f"xgrammar {kind.name}", hits(functools.partial(compiler_of, kind, text))


def outlines_hits(tokenizer):
    outlines = backend(tokenizer, "outlines", "OutlinesBackend")
    outlines.compile_grammar(Kind.JSON, SCHEMA)
    yield "outlines", hits(lambda: outlines._compile_index("a+b", outlines.vocabulary))


def enforcer_hits(tokenizer):
    if not importlib.util.find_spec("vllm.v1.structured_output.backend_lm_format_enforcer"):
        return
    from lmformatenforcer import RegexParser
    from lmformatenforcer.tokenlist import TokenList

    # The pinned release imports two names that have moved. It runs only where that is mended.
    importlib.import_module("transformers.tokenization_utils").PreTrainedTokenizerBase = object
    sys.modules["vllm.transformers_utils.tokenizer"] = SimpleNamespace(MistralTokenizer=())
    enforcer = backend(tokenizer, "lm_format_enforcer", "LMFormatEnforcerBackend")
    parsers, lists, opening = [], [], tokenizer.encode('{"a":"')
    spy(RegexParser, "__init__", parsers)
    spy(TokenList, "extend", lists)

    def decode(field):
        schema = json.dumps({"type": "object", "properties": {"a": field}})
        grammar = enforcer.compile_grammar(Kind.JSON, schema)
        # As on the scheduler's thread, which is in no scope.
        assert call_in(None, grammar.accept_tokens, "id", [*opening, *tokenizer.encode("s")])

    def built_by(made, field):
        before = len(made)
        decode(field)
        return len(made) - before

    for name, made, field in [
        ("patterns", parsers, json.loads(SCHEMA)),
        ("lengths", lists, {"type": "string", "maxLength": 2}),
    ]:
        first, *later = (call_in(scope, built_by, made, field) for scope in "aab")
        yield f"lm-format-enforcer {name}", [each < first for each in later]


def tool_check_hits(tokenizer):
    from mistral_common.guidance import grammar_factory

    lark = ("{{ fcall }}!", "auto", "tool", None, True, False, False, None, None)
    yield "mistral", hits(lambda: grammar_factory._cached_get_lark_from_jinja(*lark))
    if importlib.util.find_spec("vllm.parser.response_template_grammar"):
        from vllm.parser import response_template_grammar

        yield "response templates", hits(lambda: response_template_grammar._endings(("tool",)))


def survey(tokenizer):
    guidance = backend(tokenizer, "guidance", "GuidanceBackend")
    guidance.compile_grammar(Kind.JSON, SCHEMA)
    probes = (xgrammar_hits, outlines_hits, enforcer_hits, tool_check_hits)
    return {
        "hits": dict(each for probe in probes for each in probe(tokenizer)),
        "guidance keeps a schema": "sec[r]et" in repr(vars(guidance)),
    }


if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
    stock = survey(tokenizer)
    grammars.install()
    print(json.dumps({"stock": stock, "ours": survey(tokenizer)}))
