"""A vision model that both engines serve with random weights, and that is quick on a CPU."""

import json
from pathlib import Path

from tokenizers import Tokenizer

from testbed.sglang import model_folder

_SPECIAL = {
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
}
_TEMPLATE = """
{%- if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}\n
  {%- if message.content is string %}{{ message.content }}
  {%- else %}{% for part in message.content %}
    {%- if part.type == "text" %}{{ part.text }}
    {%- else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}
  {%- endfor %}{% endif %}<|im_end|>
{%- endfor %}<|im_start|>assistant\n"""
_CONFIG = {
    "architectures": ["Qwen2_5_VLForConditionalGeneration"],
    "model_type": "qwen2_5_vl",
    "vocab_size": 49216,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": 4096,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": True,
    "dtype": "float32",
    "rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]},
    "vision_config": {
        "depth": 1,
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_heads": 1,
        "out_hidden_size": 64,
        "fullatt_block_indexes": [0],
        "tokens_per_second": 2,
    },
}
_PROCESSOR = {
    "processor_class": "Qwen2_5_VLProcessor",
    "image_processor_type": "Qwen2VLImageProcessor",
    "min_pixels": 56 * 56,
    "max_pixels": 112 * 112,
    "patch_size": 14,
    "temporal_patch_size": 2,
    "merge_size": 2,
}


def write_vision_model(folder):
    """Qwen2.5-VL's layout, with the small model's tokenizer. Serve it with --load-format=dummy."""
    folder.mkdir()
    tokenizer = Tokenizer.from_file(str(Path(model_folder()) / "tokenizer.json"))
    tokenizer.add_special_tokens([*_SPECIAL.values()])
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "config": _CONFIG | {key: tokenizer.token_to_id(text) for key, text in _SPECIAL.items()},
        "preprocessor_config": _PROCESSOR,
        "tokenizer_config": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<|im_end|>",
            "pad_token": "<|im_end|>",
            "chat_template": _TEMPLATE,
        },
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return str(folder)
