# Merge this into LiteLLM's config, put prefixwall_hook.py beside that, and set two variables:
#
#   PREFIXWALL_URL          such as http://127.0.0.1:8000/v1. Name further replicas in
#                           PREFIXWALL_URL_2 and so on. The hook sends its key to no other address
#   PREFIXWALL_GATEWAY_KEY  from `prefixwall keys add litellm --role gateway`
#
# - The tenant is team:ID, else user:ID, else a hash of the client's key.
# - Chat, completions, responses, messages, embeddings and generateContent are served. Other calls
#   to these models get 403: pass-through, and those on which LiteLLM drops the tenant's header,
#   such as rerank and transcription.
# - LiteLLM drops `user` and `metadata.user_id` from chat, completions and messages, so the hook
#   sends a digest of the name in x-prefixwall-user. Each Claude Code session then counts as a user.
#   The keys of a team's members name no user.
# - A request's body can set upstream headers in several ways. The hook removes them all, and any
#   fallbacks that a client lists. Fallbacks in this config still work.
# - LiteLLM's model health checks name no tenant, so they fail. Probe the server's own /health.
model_list:
  - model_name: shared-model
    litellm_params:
      model: hosted_vllm/HuggingFaceTB/SmolLM2-135M-Instruct
      api_base: os.environ/PREFIXWALL_URL
      # Never put the gateway key here, in LiteLLM's database or in its own variables, such as
      # HOSTED_VLLM_API_KEY. Its pass-through routes (/vllm/..., /bedrock/...) skip the hook, and
      # would send the key along with headers that the client chooses.
      api_key: set-by-the-hook

litellm_settings:
  callbacks: prefixwall_hook.hook
  # LiteLLM's response cache is shared by all keys, and would be a leak of its own.
  cache: false
