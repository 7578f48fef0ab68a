"""What logs call their fields. Each name is as `plain_name` gives it, in order of preference."""

import re
from enum import IntEnum

from prefixwall.replay.traces.model import plain_name


def _names(spelt: str) -> tuple[str, ...]:
    return tuple(map(plain_name, spelt.split()))


class Level(IntEnum):
    """What a field names. The first level that a record fills stands for its tenant."""

    TENANT = 0
    TEAM = 1
    ORGANISATION = 2
    USER = 3
    KEY = 4
    END_USER = 5
    SESSION = 6
    # Mentioned in the notes, and never taken unasked.
    UNSURE = 7


SENDERS = {
    Level.TENANT: _names("tenant tenant_id tenant_name x-prefixwall-tenant x-tenant-id"),
    Level.TEAM: _names(
        "team_id user_api_key_team_id team team_alias team_name user_api_key_team_alias"
    ),
    Level.ORGANISATION: _names(
        "org_id organization_id organisation_id org organization organisation customer_id "
        "customer account_id account workspace_id workspace company_id company"
    ),
    Level.USER: _names(
        "user_id user safety_identifier user_api_key_user_id request_user_id username user_email"
    ),
    Level.KEY: _names("api_key user_api_key_hash user_api_key api_key_id api_key_hash key_id"),
    Level.END_USER: _names("end_user end_user_id user_api_key_end_user_id"),
    Level.SESSION: _names("session_id session"),
}
END_USERS = _names(
    "x-prefixwall-user end_user end_user_id user_api_key_end_user_id safety_identifier user "
    "user_id request_user_id username user_email"
)
LIKE_A_SENDER = re.compile(
    r".*(tenant|team|org|(?<!oper)ation|customer|account|workspace|project|client|app|user|group)"
    r"(id|uuid|name|alias|slug|key)|project|client|app|application|department|owner"
)

TIMES = _names(
    "timestamp start_time started_at request_created_at start_time_unix_nano time created "
    "created_at ts datetime request_timestamp event_time arrival_time received_at logged_at "
    "time_unix_nano unix_time epoch date"
)
LIKE_A_TIME = re.compile(r".*(time|timestamp|date|edat)(utc)?|when")

HASHES = "hashids"
CONVERSATIONS = _names("conversations conversation")
MESSAGES = _names("messages gen_ai.input.messages contents")
PROMPTS = (
    *MESSAGES,
    *_names("input prompt prompt_token_ids input_ids user_prompt gen_ai.prompt input.value"),
)
# In JSON these say too little: they are as often an answer or a log line.
PROMPT_COLUMNS = _names("sentence text message question user_message query")
SYSTEMS = _names(
    "system_prompt system system_message system_instruction system_instructions system_text "
    "sys_prompt developer_prompt developer_message instructions instruction preamble "
    "gen_ai.system_instructions"
)
TOOLS = _names("tools gen_ai.tool.definitions")
MODELS = _names("model provided_model_name request_model gen_ai.request.model model_name model_id")
LIKE_A_PROMPT = re.compile(
    r".*(prompt|instructions?|context|history|documents|persona|prefix|question|template)(text)?"
    r"|sys(tem)?(msg|content|role)?|messages|tools|functions"
    r"|(user)?(input|query)|usermessage"
)

# Objects that may hold the request, and objects that only say more about it.
WHOLE_REQUESTS = _names("proxy_server_request body request request_body request_json")
INPUTS = _names("input input.value")
WRAPPERS = (
    *WHOLE_REQUESTS,
    *INPUTS,
    *_names("req payload input_body_json kwargs params attributes standard_logging_object"),
    *_names("json_payload _source data"),
)
ANNEXES = _names(
    "metadata litellm_metadata properties request_properties headers model_parameters extra_body "
    "config tool_config"
)

# A record with one of these is from LiteLLM, and one with the other from Helicone.
LITELLM = frozenset(_names("call_type proxy_server_request"))
HELICONE = plain_name("request_created_at")
