# Prometheus alerting rules for Trimtab. Name this file under rule_files.
groups:
  - name: trimtab
    rules:
      - alert: TrimtabFallback
        expr: trimtab_sched_fallback_active == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "The built-in plan runs in place of the policy of {{ $labels.enclave }} on {{ $labels.instance }}"
          description: "`trimtab status` gives the cause."
      - alert: TrimtabFallbackRepeats
        expr: increase(trimtab_sched_fallbacks_total[15m]) > 3
        labels: { severity: warning }
        annotations:
          summary: "The policy of {{ $labels.enclave }} on {{ $labels.instance }} keeps falling back"
          description: "The daemon's log gives each cause."
      - alert: TrimtabEjected
        expr: increase(trimtab_sched_ejections_total[15m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "The kernel ejected Trimtab's scheduler on {{ $labels.instance }}"
          description: "`trimtab status` gives the kernel's reason, and the daemon's log has its dump."
      - alert: TrimtabDetached
        expr: trimtab_sched_detached == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Trimtab's scheduler is off on {{ $labels.instance }}"
          description: "Once the cause is gone, `trimtab reload` attaches it again."
      - alert: TrimtabLimitsFallback
        expr: trimtab_limits_fallback_active == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "Budgets are split evenly on {{ $labels.instance }}, because the limits policy is lost"
          description: "`trimtab status` gives the cause."
      - alert: TrimtabLimitsHalted
        expr: trimtab_limits_halted == 1
        labels: { severity: critical }
        annotations:
          summary: "No budget is enforced on {{ $labels.instance }}"
          description: "The journal in /run/trimtab cannot be written."
      - alert: TrimtabOomKill
        expr: increase(trimtab_limits_oom_kills_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "A member on {{ $labels.instance }} was killed for want of memory"
          description: "`trimtab status` shows which, and `trimtab why` the bound that it met."
      - alert: TrimtabMemtierHalted
        expr: trimtab_memtier_halted == 1 or trimtab_memtier_fallback_active == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "No memory is being tiered on {{ $labels.instance }}"
          description: "`trimtab status` gives the cause."
      - alert: TrimtabMemtierGuardRepeats
        expr: increase(trimtab_memtier_guard_trips_total[1h]) > 3
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.target }} on {{ $labels.instance }} keeps needing its demoted pages back"
          description: "A longer epoch demotes less."
      - alert: TrimtabWakeOverBudget
        expr: rate(trimtab_wake_over_budget_total[5m]) > rate(trimtab_wake_boosted_total[5m])
        for: 10m
        labels: { severity: info }
        annotations:
          summary: "Most completions on {{ $labels.instance }} find the boost budget spent"
          description: "`trimtab top` shows the busiest queues."
      - alert: TrimtabWakeOrShapeDegraded
        expr: trimtab_wake_halted == 1 or trimtab_wake_fallback_active == 1 or trimtab_shape_halted == 1 or trimtab_shape_fallback_active == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "Wake-ups or shaping on {{ $labels.instance }} are halted, or have lost their policy"
          description: "`trimtab status` gives the cause."
      - alert: TrimtabFlowNotEnforced
        expr: trimtab_shape_enforced == 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The flow {{ $labels.flow }} on {{ $labels.instance }} is not shaped"
          description: "`trimtab status` gives the cause."
      - alert: TrimtabPromiseBroken
        expr: increase(trimtab_shape_violations_total[15m]) > 10
        labels: { severity: warning }
        annotations:
          summary: "The flow {{ $labels.flow }} on {{ $labels.instance }} keeps falling short of its rate"
          description: "Its resource may have less than its profile says, or the flow too few requests in flight."
      - alert: TrimtabServiceHasNoBackend
        expr: increase(trimtab_steer_unserved_total[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "Connections to {{ $labels.service }} on {{ $labels.instance }} have found no backend"
          description: "`trimtab status` lists the backends, and says why a cgroup is none."
      - alert: TrimtabAgentLost
        expr: trimtab_link_connected == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} runs its own policies, for want of an agent"
          description: "`trimtab status` says why the last was lost."
      - alert: TrimtabMechanismPanicked
        expr: increase(trimtab_mechanism_panics_total[15m]) > 0 or trimtab_mechanism_restarting == 1
        labels: { severity: warning }
        annotations:
          summary: "The {{ $labels.subsystem }} mechanism on {{ $labels.instance }} has panicked, and was restored and restarted"
          description: "The daemon's log has the cause. Please report it."
      # These two are for the cgroups of metrics.cgroups. The first replaces alerts on cpu.stat, such as
      # CPUThrottlingHigh, since under sched_ext that file shows no throttling.
      - alert: TrimtabCpuThrottlingHigh
        expr: increase(trimtab_cgroup_throttled_periods_total[5m]) / increase(trimtab_cgroup_periods_total[5m]) > 0.25
        for: 15m
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.cgroup }} on {{ $labels.instance }} runs out of quota in {{ $value | humanizePercentage }} of its periods"
          description: "`trimtab why` says what that costs it."
      - alert: TrimtabCpuWaitsHigh
        expr: histogram_quantile(0.99, rate(trimtab_cgroup_wait_seconds_bucket[5m])) > 0.02
        for: 15m
        labels: { severity: info }
        annotations:
          summary: "The threads of {{ $labels.cgroup }} on {{ $labels.instance }} wait {{ $value | humanizeDuration }} for a CPU at the 99th percentile"
          description: "`trimtab why` says for whom."
      - alert: TrimtabCardIsAway
        expr: trimtab_card_connected == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "The card {{ $labels.card }} of {{ $labels.instance }} has no agent"
          description: "Its mounts, servers and calls do not work. `trimtab status` says why the last agent was lost."
