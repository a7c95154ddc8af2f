# Alerts for both services. alerts_test.yml has their tests, for `promtool test rules`.
groups:
  - name: workcell
    rules:
      - alert: WorkcellDown
        expr: up{job=~".*workcell.*"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} can't be scraped."
          description: "Check that the service runs, and that Prometheus has the operator's token."

      - alert: WorkcellMissing
        expr: absent(workcell_task_slots) or absent(workcell_max_sandboxes)
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "One of the two services reports no metrics."
          description: "Check that both run, and that Prometheus has a job for each."

      - alert: WorkcellNotAcceptingTasks
        expr: workcell_accepting_tasks == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} can't store new tasks."
          description: "Its disk is full, or its database does not answer. /healthz says which."

      - alert: WorkcellServerErrors
        expr: >-
          sum by (job) (rate(workcell_calls_total{code=~"INTERNAL|UNAVAILABLE"}[5m]))
          / sum by (job) (rate(workcell_calls_total[5m])) > 0.05
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: "Over 5% of the calls to {{ $labels.job }} fail on the server's side."
          description: "The audit log has each call's reason, and the service's log has the cause."

      # Every replica reports the queue of the whole cluster, hence `max`.
      - alert: WorkcellQueueSlow
        expr: max by (job) (workcell_oldest_queued_seconds) > 600
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "A task has been queued for over 10 minutes."
          description: "See `workcell status`. Add replicas, or raise WORKCELL_MAX_RUNNING_TASKS."

      - alert: WorkcellQueueNearlyFull
        expr: >-
          max by (job) (workcell_tasks{status="queued"})
          > 0.8 * min by (job) (workcell_max_queued_tasks > 0)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The queue is over 80% full."
          description: "A full queue refuses tasks. Add replicas, or raise WORKCELL_MAX_QUEUED_TASKS."

      - alert: WorkcellTasksFailing
        expr: >-
          sum by (job) (increase(workcell_tasks_finished_total{status="failed"}[30m])) >= 5
          and sum by (job) (increase(workcell_tasks_finished_total{status="failed"}[30m]))
          / sum by (job) (increase(workcell_tasks_finished_total[30m])) > 0.5
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Most tasks are failing."
          description: "See `workcell tasks list --all-tenants --status failed`, or the dashboard for the reasons."

      - alert: WorkcellModelFailing
        expr: >-
          sum by (job, model) (increase(workcell_model_call_seconds_count{outcome="failed"}[10m])) >= 5
          and sum by (job, model) (increase(workcell_model_call_seconds_count{outcome="failed"}[10m]))
          / sum by (job, model) (increase(workcell_model_call_seconds_count[10m])) > 0.25
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Over a quarter of the calls to {{ $labels.model }} fail."
          description: "`workcell status` has the last error. Check the provider, the key and its credit."

      # A breaker stays open for a model that nobody calls any more, which needs no alert.
      - alert: WorkcellBreakerOpen
        expr: >-
          max by (job, model) (workcell_breaker_open) == 1
          and sum by (job, model) (increase(workcell_model_call_seconds_count{outcome="failed"}[10m])) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Tasks are being kept away from {{ $labels.model }}."
          description: "They use their fallback meanwhile. `workcell models set` changes the default models."

      # Set this limit to suit your budget.
      - alert: WorkcellSpendingHigh
        expr: sum by (job) (increase(workcell_cost_usd_total[1h])) > 100
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Tasks cost over 100 USD in the last hour."
          description: "`workcell usage --since 1h` says whose they were."

      - alert: WorkcellSandboxesNearlyFull
        expr: workcell_sandboxes / workcell_max_sandboxes > 0.9
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} is using over 90% of its sandboxes."
          description: "See `workcell sandboxes list --all-tenants --include-tasks`. Add replicas, or raise WORKCELL_MAX_SANDBOXES."

      - alert: WorkcellSandboxHostLow
        expr: increase(workcell_sandbox_limit_hits_total{limit=~"HOST_DISK_LOW|HOST_MEMORY_LOW"}[10m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has refused or stopped work with {{ $labels.limit }}."
          description: "Free disk or memory on its host, or run fewer sandboxes there."

      - alert: WorkcellWebhookBacklog
        expr: max by (job) (workcell_webhook_backlog) > 1000
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "Over 1,000 events are waiting for the webhook's receiver."
          description: "Check the receiver. Once the backlog is full, the oldest events are dropped."

      - alert: WorkcellWebhookDropping
        expr: sum by (job) (increase(workcell_webhook_events_total{outcome="dropped"}[15m])) > 0
        labels:
          severity: critical
        annotations:
          summary: "Events for the webhook have been dropped."
          description: "Mend the receiver, and read what it missed with ListTasks and WatchTask."
