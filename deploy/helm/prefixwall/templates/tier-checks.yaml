{{- /*
A replica knows a token's tenant only by a name from the gateway, and holds it to `defaults`. So a
tier can be stricter than those, and no looser.
*/}}
{{- $config := .Values.config }}
{{- $defaults := $config.defaults | default dict }}
{{- $limits := dict
  "sharing" ($defaults.sharing | default "full" | lower)
  "scope" ($defaults.scope | default "tenant" | lower)
  "share" ($defaults.share | default $config.share | default "prompt" | lower)
}}
{{- /* Under `isolate`, "full" and "read" get the same hits. */}}
{{- if and (eq ($config.policy | default "isolate" | lower) "isolate") (eq $limits.sharing "read") }}
{{- $_ := set $limits "sharing" "full" }}
{{- end }}
{{- $looseness := dict "none" 0 "read" 1 "full" 2 "request" 0 "user" 1 "tenant" 2 "pooled" 3 "preamble" 0 "prompt" 1 }}

{{- $tables := dict }}
{{- range $name, $issuer := $config.issuers }}
{{- $_ := set $tables $name $issuer }}
{{- range $value, $tier := $issuer.tiers }}
{{- $_ := set $tables (printf "%s.tiers.%s" $name $value) $tier }}
{{- end }}
{{- end }}

{{- range $name, $table := $tables }}
{{- range $rule, $limit := $limits }}
{{- $value := get ($table | default dict) $rule | default $limit | lower }}
{{- if gt (int (get $looseness $value)) (int (get $looseness $limit)) }}
{{- fail (printf "config.issuers.%s.%s would have no effect, as the replicas hold every token to config.defaults. Set config.defaults.%s to the same value, and tighten it for the other tokens." $name $rule $rule) }}
{{- end }}
{{- end }}
{{- end }}
