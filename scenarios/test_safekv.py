"""The SafeKV baseline with its real PII model."""

import json

import pytest
from transformers import AutoTokenizer, BertConfig, BertModel

from prefixwall.errors import PrefixWallError
from prefixwall.lab.safekv.classifier import PII_MODEL, Classifier
from tests.commands import prefixwall


def test_probes_find_the_secrets_that_the_classifier_misses(tmp_path):
    flags = ["--simulate", "--secrets", 2, "--baseline", "safekv", "--out", tmp_path]

    assert prefixwall("bench", "probes", *flags).code == 0

    table = json.loads((tmp_path / "probes.json").read_text())["safekv"]["told_apart"]
    assert table["dictionary"] == {"e-mail": 0, "name": 0, "price": 2, "project": 2}


def test_a_name_past_the_models_window_is_found():
    classifier, opening = Classifier(), "the sky is blue. " * 110 + "Ask "
    assert len(AutoTokenizer.from_pretrained(PII_MODEL).tokenize(opening)) > 512

    assert classifier.first_finding(opening + "Maria Lopez.") == len(opening)
    assert classifier.first_finding("Answer in JSON, as Microsoft does.") is None
    costs = classifier.costs()
    assert (costs["texts"], costs["flagged_by_patterns"], costs["flagged_by_model"]) == (2, 0, 1)
    assert costs["seconds"] > costs["model_seconds"] > 0


def test_a_model_that_cannot_label_tokens_is_refused(tmp_path):
    with pytest.raises(PrefixWallError, match="Could not load"):
        Classifier(str(tmp_path)).first_finding("Hello.")

    tiny = BertConfig(hidden_size=12, num_hidden_layers=1, intermediate_size=12)
    BertModel(tiny).save_pretrained(tmp_path)
    AutoTokenizer.from_pretrained(PII_MODEL).save_pretrained(tmp_path)
    with pytest.raises(PrefixWallError, match="not trained to label tokens"):
        Classifier(str(tmp_path)).first_finding("Hello.")


@pytest.mark.parametrize(
    ("secret", "is_shared"), [("The customer is Maria Lopez.", False), ("We bid $41,500.", True)]
)
def test_replay_shares_a_prompt_unless_the_classifier_flags_it(tmp_path, secret, is_shared):
    messages = [{"role": "system", "content": f"{secret} " + "Answer briefly and kindly. " * 8}]
    trace = tmp_path / "trace.jsonl"
    trace.write_text("\n".join(json.dumps({"tenant": t, "messages": messages}) for t in "abc"))

    result = prefixwall("replay", trace, "--baseline", "safekv", "--json")

    report = json.loads(result.out)
    safekv, unprotected = report["baselines"]["safekv"], report["policies"]["open"]["hit_blocks"]
    assert unprotected > 0
    assert safekv["hit_blocks"] == (unprotected if is_shared else 0)
    assert (safekv["costs"]["texts"], safekv["costs"]["flagged_by_model"]) == (1, not is_shared)
    assert "Loading weights" not in result.err
