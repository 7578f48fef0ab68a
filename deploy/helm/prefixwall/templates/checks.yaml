{{- /* Refusals that values.schema.json cannot express. None quotes a value. */}}
{{- if eq (toJson .Values.enabled) "false" }}
{{- fail "`enabled` is false, but only a parent chart can act on that. Give its dependency a `condition` that names this value." }}
{{- end }}
{{- /* `global` belongs to a parent chart, and nothing here reads it. */}}
{{- $own := omit .Values "global" }}
{{- if regexMatch "pw-[A-Za-z0-9_-]{43}" (toJson $own) }}
{{- fail "The values hold a key. Keys go in the Secret, and only their digests in values." }}
{{- end }}
{{- if regexMatch "postgres(ql)?(\\+psycopg)?://" (toJson (omit $own "publish")) }}
{{- fail "The values hold a database URL. It goes in the Secret, as `database`." }}
{{- end }}
{{- if not (regexMatch "^[a-z][a-z0-9-]{0,43}$" (include "prefixwall.name" .)) }}
{{- fail "The release's name and any alias go into host names. In all, use at most 44 letters, digits and hyphens, starting with a letter." }}
{{- end }}
{{- if and (eq .Values.config.upstream.routing "prefix") (not .Values.router.balanceFactor) }}
{{- fail "Routing by prefix sends all users of one prompt to one replica. Bound its load with router.balanceFactor, such as 150." }}
{{- end }}
{{- if and .Values.monitoring.enabled (not .Values.keyDigests.scraper) }}
{{- fail "monitoring needs keyDigests.scraper: the digest of `scraper-key` in the Secret." }}
{{- end }}
{{- if and .Values.networkPolicy.enabled (not .Values.networkPolicy.gatewayEgress) }}
{{- range $name, $issuer := .Values.config.issuers }}
{{- if not $issuer.jwks_file }}
{{- fail (printf "The gateway could not fetch the keys of issuer %s. Add a rule to networkPolicy.gatewayEgress." $name) }}
{{- end }}
{{- end }}
{{- end }}
