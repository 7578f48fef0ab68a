"""Requests in the shapes of Claude Code 2.1 and Codex 0.177, with text written for these tests."""

import json
import uuid

MARK = {"cache_control": {"type": "ephemeral"}}
KEEP_THINKING = {"type": "clear_thinking_20251015", "keep": "all"}
ROLE = "You help with programming"
RULES = "Read a file before you change it"


def fresh():
    return str(uuid.uuid4())


def text(words, kind="text"):
    return {"type": kind, "text": words}


def claude_code(rules=RULES, billing=None, edits=(KEEP_THINKING,)):
    billing = billing or f"cc_version=2.1.0.{fresh()[:3]}; cc_entrypoint=cli;"
    return {
        "model": "claude",
        "max_tokens": 1,
        "system": [
            text(f"x-anthropic-billing-header: {billing}"),
            text(ROLE) | MARK,
            text(rules) | MARK,
        ],
        "tools": [{"name": "edit", "input_schema": {"type": "object"}}],
        "messages": [
            {"role": "user", "content": [text(fresh())]},
            {"role": "system", "content": [text(f"The folder is /{fresh()}") | MARK]},
        ],
        "metadata": {"user_id": json.dumps({"device_id": "d" * 64, "session_id": fresh()})},
        "thinking": {"type": "adaptive"},
        "context_management": {"edits": list(edits)},
        "output_config": {"effort": "medium"},
    }


def codex():
    def message(role, words):
        content = [text(words, "input_text")]
        return {"type": "message", "id": f"msg_{fresh()}", "role": role, "content": content}

    tools = [{"type": "function", "name": "edit", "parameters": {"type": "object"}}]
    return {
        "model": "gpt-6-sol",
        "input": [
            {"type": "additional_tools", "id": fresh(), "role": "developer", "tools": tools},
            message("developer", ROLE),
            message("developer", f"Skills are in /{fresh()}"),
            message("user", fresh()),
        ],
        "tool_choice": "auto",
        "reasoning": {"effort": "low"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": fresh(),
        "text": {"verbosity": "low"},
        "client_metadata": {"turn_id": fresh(), "file_id": "a label, not a reference"},
    }
