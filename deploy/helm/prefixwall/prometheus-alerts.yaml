groups:
  - name: prefixwall
    rules:
      - alert: PrefixWallUnprotected
        expr: prefixwall_policy{policy="open"} == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} runs policy open, so tenants can probe each other."
      - alert: PrefixWallMissing
        expr: count by (instance) (vllm:num_requests_running or sglang:num_running_reqs) unless count by (instance) (prefixwall_config_broken)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} runs an engine without PrefixWall."
      - alert: PrefixWallScrapeFailed
        # The name of your scrape job must contain "prefixwall". The Helm chart sets `ready`.
        expr: up{job=~".*prefixwall.*", ready!="false"} == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped, so its other alerts are silent. Check the scraper key."
      - alert: PrefixWallConfigBroken
        expr: prefixwall_config_broken == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} refuses its config, so revoked keys may still work, or its upstream refuses it. See its log."
      - alert: PrefixWallErrors
        expr: increase(prefixwall_errors_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Errors inside PrefixWall on {{ $labels.instance }} made requests private."
      - alert: PrefixWallPoolFailed
        expr: prefixwall_pool_failed == 1
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has no fair eviction, pins or cache_ttl. See its log."
      - alert: PrefixWallUnstampedRequests
        expr: increase(prefixwall_unstamped_requests_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Requests reach the engine of {{ $labels.instance }} without passing the middleware."
      - alert: PrefixWallProbing
        expr: increase(prefixwall_probing_alerts_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "A tenant seems to probe {{ $labels.instance }}. Search its log for probing_suspected."
      - alert: PrefixWallUserChurn
        expr: increase(prefixwall_user_churn_alerts_total[15m]) > 0
        labels: { severity: info }
        annotations:
          summary: "A client of {{ $labels.instance }} seems to name a new user in each request, and loses hits. Search its log for user_churn_suspected."
      - alert: PrefixWallRecordsDropped
        expr: increase(prefixwall_dropped_records_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot write usage or trace records."
      # The next three can fire only under policy selective.
      - alert: PrefixWallLedgerFull
        expr: rate(prefixwall_refused_entries_total[1h]) > 0.1 * rate(prefixwall_requests_total[1h])
        for: 1h
        labels: { severity: info }
        annotations:
          summary: "A full ledger costs {{ $labels.instance }} hits. Raise ledger_memory or ledger_tenants."
      - alert: PrefixWallLendingStopped
        expr: prefixwall_lending_stopped == 1
        labels: { severity: info }
        annotations:
          summary: "An owner's rules were tightened, so {{ $labels.instance }} lends no blocks until its window ends."
      - alert: PrefixWallSuspended
        expr: prefixwall_activator_suspended == 1
        for: 15m
        labels: { severity: info }
        annotations:
          summary: "The Activator has suspended protection on {{ $labels.instance }}."
      - alert: PrefixWallTenantsDown
        expr: prefixwall_tenants_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot read the tenants in its database, so it misses revocations."
      - alert: PrefixWallCatalogueDown
        expr: prefixwall_catalogue_up == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot read or write its database. See catalogue in /prefixwall/status."
      - alert: PrefixWallCatalogueStale
        expr: prefixwall_catalogue_age_seconds > 60
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has read no approval or denial for a minute. At five it stops sharing."
      - alert: PrefixWallSharingHalted
        expr: prefixwall_catalogue_halted == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} shares nothing, as it cannot read its catalogue. Expect more prefill."
      - alert: PrefixWallEntriesStopped
        # Every replica gives the same count, so a job has one alert.
        expr: max by (job) (prefixwall_stopped_entries) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Public entries of {{ $labels.job }} have stopped matching. `prefixwall prefixes list` says why."
      - alert: PrefixWallPreamblesUncounted
        expr: rate(prefixwall_catalogue_uncounted_total[15m]) > 0
        for: 30m
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.instance }} cannot count every preamble, so suggestions may come late."
      - alert: PrefixWallSuggestionsWaiting
        # It clears once there are no more suggestions than a day ago, so skipped ones do not nag.
        expr: >-
          max by (job) (prefixwall_catalogue_entries{state="suggested"})
          > max by (job) (prefixwall_catalogue_entries{state="suggested"} offset 1d)
        for: 1h
        labels: { severity: info }
        annotations:
          summary: "New prefixes are suggested for {{ $labels.job }}. Run `prefixwall prefixes review`."
