"""What vLLM's API process does with a body, up to the tokens, under real chat templates.

All but Mistral's use the small model's tokenizer, for which their special tokens are plain text.
"""

import atexit
import copy
import functools
import tempfile
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace

from prefixwall import SMALL_MODEL
from prefixwall.approvals.bodies import MESSAGES
from prefixwall.engines.vllm.rendering import render
from testbed.environments import chat_templates

# Mistral's own code and tokenizer of version 3, which put the tools before the last user turn.
MISTRAL = "mistral_instruct_tokenizer_240323.model.v3"


class FrontEnd:
    """`rendered` has the bodies that the API half has asked for."""

    def __init__(self, renderer, template):
        from vllm.entrypoints.anthropic.serving import AnthropicServingMessages as Messages
        from vllm.renderers.online_renderer import OnlineRenderer

        online = OnlineRenderer(
            renderer.model_config,
            renderer,
            request_logger=None,
            chat_template=template,
            chat_template_content_format="auto",
            trust_request_chat_template=True,
            enable_auto_tools=True,
            tool_parser="hermes" if template else "mistral",
        )
        self._messages = SimpleNamespace(
            _merge_inline_system=Messages._should_merge_inline_system(online),
            to_chat_completion_request=Messages.to_chat_completion_request,
        )
        self._state = SimpleNamespace(
            engine_client=renderer,
            online_renderer=online,
            anthropic_serving_messages=self._messages,
        )
        self.tokenizer, self.rendered = renderer.tokenizer, []

    async def render(self, route, body):
        self.rendered.append(copy.deepcopy(body))
        return await render(self._state, route, body)

    async def tokens(self, route, body):
        """Of a client's request, with none of PrefixWall's code."""
        from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
        from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

        renderer, body = self._state.online_renderer, copy.deepcopy(body)
        if "input" in body:
            result = await renderer.render_responses(ResponsesRequest(**body))
            return result.engine_input["prompt_token_ids"]
        if route == MESSAGES:
            request = self._messages.to_chat_completion_request(
                AnthropicMessagesRequest(model="m", **body),
                merge_inline_system=self._messages._merge_inline_system,
            )
        else:
            request = ChatCompletionRequest(**body)
        _, (engine_input,) = await renderer.render_chat(request)
        return engine_input["prompt_token_ids"]


def front_end(template):
    """Takes a template's name or its text."""
    if template == MISTRAL:
        return FrontEnd(_mistral_renderer(), None)
    text = template if "{" in template else (_templates() / f"{template}.jinja").read_text()
    return FrontEnd(_renderer(), text)


_templates = functools.cache(chat_templates)


@functools.cache
def _renderer(**options):
    from vllm.config import ModelConfig, VllmConfig
    from vllm.renderers import renderer_from_config

    config = ModelConfig(SMALL_MODEL, dtype="float32", **options)
    renderer = renderer_from_config(VllmConfig(model_config=config))
    atexit.register(renderer.shutdown)
    return renderer


@functools.cache
def _mistral_renderer():
    with tempfile.TemporaryDirectory() as folder:
        data = (files("mistral_common") / "data" / MISTRAL).read_bytes()
        Path(folder, "tokenizer.model.v3").write_bytes(data)
        return _renderer(tokenizer=folder, tokenizer_mode="mistral")
