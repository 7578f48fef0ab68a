"""What logs call their fields, in order of preference. Case and punctuation do not count."""

import re

# Who sent a request, from the widest name to the narrowest.
TENANT = "tenant tenant_id tenant_name x-prefixwall-tenant x-tenant-id"
TEAM = "team_id user_api_key_team_id team team_alias team_name user_api_key_team_alias"
ORGANISATION = (
    "org_id organization_id organisation_id org organization organisation customer_id customer "
    "account_id account workspace_id workspace company_id company"
)
USER = "user_id user safety_identifier user_api_key_user_id request_user_id username user_email"
KEY = "api_key user_api_key_hash user_api_key api_key_id api_key_hash key_id"
END_USER = "end_user end_user_id user_api_key_end_user_id"
SESSION = "session_id session"
SENDERS = {
    "tenant": TENANT,
    "team": TEAM,
    "organisation": ORGANISATION,
    "user": USER,
    "key": KEY,
    "end_user": END_USER,
    "session": SESSION,
}

TIMES = (
    "timestamp start_time started_at request_created_at start_time_unix_nano time created "
    "created_at ts datetime request_timestamp event_time arrival_time received_at logged_at "
    "time_unix_nano unix_time epoch date"
)

CONVERSATIONS = "conversations conversation"
MESSAGES = "messages gen_ai.input.messages llm.input_messages contents"
INPUTS = "input input.value langfuse.observation.input"
PROMPTS = "messages contents input prompt prompt_token_ids input_ids user_prompt"
# In JSON these say too little: they are as often an answer or a log line.
PROMPT_COLUMNS = "sentence text message question user_message query"
# Not a bare "system", which outside the request as often names a service.
SYSTEMS = (
    "system_prompt system_message system_instruction system_instructions system_text sys_prompt "
    "developer_prompt developer_message instructions instruction preamble"
)
TOOLS = "tools tool_config.tools"
MODELS = "model provided_model_name request_model model_name model_id"
# Variables of the chat template, and other options of a request that bear on the cache.
SETTINGS = (
    "chat_template_kwargs reasoning_effort documents add_generation_prompt continue_final_message"
)
OPTIONS = "cache_salt prompt_cache_key previous_response_id cached_content"

# Objects that say more about a request, and objects that hold one as it was sent.
ANNEXES = "metadata litellm_metadata properties request_properties headers"
REQUESTS = (
    "proxy_server_request proxy_server_request.body body request request_body request_json "
    "req.body model_input full_request"
)

# The notes name such fields when they are passed over. These match plain names.
LIKE_A_SENDER = re.compile(
    r".*(tenant|team|org|(?<!oper)ation|customer|account|workspace|project|client|app|user|group)"
    r"(id|uuid|name|alias|slug|key)|project|client|app|application|department|owner"
)
LIKE_A_TIME = re.compile(r".*(time|timestamp|date|edat)(utc)?|when")
LIKE_A_PROMPT = re.compile(
    r".*(prompt|instructions?|context|history|documents|persona|prefix|question|template)(text)?"
    r"|sys(tem)?(msg|content|role)?|messages|tools|functions"
    r"|(user)?(input|query)|usermessage"
)
