# Each test has a time at which its alert must be quiet, and one at which it must fire.
rule_files:
  - alerts.yml

tests:
  - name: Only a Workcell target that stays down
    interval: 1m
    input_series:
      - series: up{job="workcell-agent",instance="a"}
        values: 1 0x9
      - series: up{job="workcell-agent",instance="b"}
        values: 1 0 1x8
      - series: up{job="other",instance="o"}
        values: 0x10
    promql_expr_test:
      - expr: ALERTS{alertname="WorkcellDown",alertstate="firing"}
        eval_time: 2m
        exp_samples: []
      - expr: ALERTS{alertname="WorkcellDown",alertstate="firing"}
        eval_time: 4m
        exp_samples:
          - labels: ALERTS{alertname="WorkcellDown",alertstate="firing",severity="critical",job="workcell-agent",instance="a"}
            value: 1

  - name: The sandbox service's metrics stop
    interval: 1m
    input_series:
      - series: workcell_task_slots{job="workcell-agent",instance="a"}
        values: 50x30
      - series: workcell_max_sandboxes{job="workcell-sandbox",instance="s"}
        values: 128x9 stale
    promql_expr_test:
      - expr: ALERTS{alertname="WorkcellMissing",alertstate="firing"}
        eval_time: 14m
        exp_samples: []
      - expr: ALERTS{alertname="WorkcellMissing",alertstate="firing"}
        eval_time: 16m
        exp_samples:
          - labels: ALERTS{alertname="WorkcellMissing",alertstate="firing",severity="critical"}
            value: 1

  - name: One replica's disk fills
    interval: 1m
    input_series:
      - series: workcell_accepting_tasks{job="workcell-agent",instance="a"}
        values: 1 0x9
      - series: workcell_accepting_tasks{job="workcell-agent",instance="b"}
        values: 1x10
    promql_expr_test:
      - expr: ALERTS{alertname="WorkcellNotAcceptingTasks",alertstate="firing"}
        eval_time: 2m
        exp_samples: []
      - expr: ALERTS{alertname="WorkcellNotAcceptingTasks",alertstate="firing"}
        eval_time: 4m
        exp_samples:
          - labels: ALERTS{alertname="WorkcellNotAcceptingTasks",alertstate="firing",severity="critical",job="workcell-agent",instance="a"}
            value: 1

  - name: The server's errors count, and the callers' don't
    interval: 1m
    input_series:
      - series: workcell_calls_total{job="workcell-agent",instance="a",code="OK"}
        values: 0+90x20
      - series: workcell_calls_total{job="workcell-agent",instance="a",code="INTERNAL"}
        values: 0+10x20
      - series: workcell_calls_total{job="workcell-sandbox",instance="s",code="NOT_FOUND"}
        values: 0+90x20
      - series: workcell_calls_total{job="workcell-sandbox",instance="s",code="UNAVAILABLE"}
        values: 0+1x20
    promql_expr_test:
      - expr: ALERTS{alertname="WorkcellServerErrors",alertstate="firing"}
        eval_time: 9m
        exp_samples: []
      - expr: ALERTS{alertname="WorkcellServerErrors",alertstate="firing"}
        eval_time: 15m
        exp_samples:
          - labels: ALERTS{alertname="WorkcellServerErrors",alertstate="firing",severity="critical",job="workcell-agent"}
            value: 1

  - name: Two replicas report one queue
    interval: 1m
    input_series:
      - series: workcell_oldest_queued_seconds{job="workcell-agent",instance="a"}
        values: 0+60x20
      - series: workcell_oldest_queued_seconds{job="workcell-agent",instance="b"}
        values: 0+60x20
    promql_expr_test:
      - expr: ALERTS{alertname="WorkcellQueueSlow",alertstate="firing"}
        eval_time: 15m
        exp_samples: []
      - expr: ALERTS{alertname="WorkcellQueueSlow",alertstate="firing"}
        eval_time: 17m
        exp_samples:
          - labels: ALERTS{alertname="WorkcellQueueSlow",alertstate="firing",severity="warning",job="workcell-agent"}
            value: 1

  - name: Replicas' counts of one queue are not added up
    interval: 1m
    input_series:
      - series: workcell_tasks{job="workcell-agent",instance="a",status="queued"}
        values: 500x9 900x10
      - series: workcell_tasks{job="workcell-agent",instance="b",status="queued"}
        values: 500x9 900x10
      - series: workcell_max_queued_tasks{job="workcell-agent",instance="a"}
        values: 1000x20
      - series: workcell_max_queued_tasks{job="workcell-agent",instance="b"}
        values: 1000x20
    promql_expr_test:
      - expr: ALERTS{alertname="WorkcellQueueNearlyFull",alertstate="firing"}
        eval_time: 14m
        exp_samples: []
      - expr: ALERTS{alertname="WorkcellQueueNearlyFull",alertstate="firing"}
        eval_time: 16m
        exp_samples:
          - labels: ALERTS{alertname="WorkcellQueueNearlyFull",alertstate="firing",severity="warning",job="workcell-agent"}
            value: 1

  - name: Many failures count, and a single one doesn't
    interval: 1m
    input_series:
      - series: workcell_tasks_finished_total{job="workcell-agent",instance="a",status="failed"}
        values: 0+3x30
      - series: workcell_tasks_finished_total{job="workcell-agent",instance="a",status="succeeded"}
        values: 0+1x30
      - series: workcell_tasks_finished_total{job="quiet",instance="q",status="failed"}
        values: 0 1x30
    promql_expr_test:
      - expr: ALERTS{alertname="WorkcellTasksFailing",alertstate="firing"}
        eval_time: 15m
        exp_samples: []
      - expr: ALERTS{alertname="WorkcellTasksFailing",alertstate="firing"}
        eval_time: 25m
        exp_samples:
          - labels: ALERTS{alertname="WorkcellTasksFailing",alertstate="firing",severity="warning",job="workcell-agent"}
            value: 1

  - name: One model of two fails often
    interval: 1m
    input_series:
      - series: workcell_model_call_seconds_count{job="workcell-agent",instance="a",model="bad",outcome="failed"}
        values: 0+5x20
      - series: workcell_model_call_seconds_count{job="workcell-agent",instance="a",model="bad",outcome="ok"}
        values: 0+5x20
      - series: workcell_model_call_seconds_count{job="workcell-agent",instance="a",model="good",outcome="failed"}
        values: 0+1x20
      - series: workcell_model_call_seconds_count{job="workcell-agent",instance="a",model="good",outcome="ok"}
        values: 0+20x20
    promql_expr_test:
      - expr: ALERTS{alertname="WorkcellModelFailing",alertstate="firing"}
        eval_time: 5m
        exp_samples: []
      - expr: ALERTS{alertname="WorkcellModelFailing",alertstate="firing"}
        eval_time: 10m
        exp_samples:
          - labels: ALERTS{alertname="WorkcellModelFailing",alertstate="firing",severity="warning",job="workcell-agent",model="bad"}
            value: 1

  - name: Only a model that is still being tried
    interval: 1m
    input_series:
      - series: workcell_breaker_open{job="workcell-agent",instance="a",model="tried"}
        values: 1x30
      - series: workcell_breaker_open{job="workcell-agent",instance="a",model="retired"}
        values: 1x30
      - series: workcell_model_call_seconds_count{job="workcell-agent",instance="a",model="tried",outcome="failed"}
        values: 0+1x30
      - series: workcell_model_call_seconds_count{job="workcell-agent",instance="a",model="retired",outcome="failed"}
        values: 3x30
    promql_expr_test:
      - expr: ALERTS{alertname="WorkcellBreakerOpen",alertstate="firing"}
        eval_time: 15m
        exp_samples: []
      - expr: ALERTS{alertname="WorkcellBreakerOpen",alertstate="firing"}
        eval_time: 20m
        exp_samples:
          - labels: ALERTS{alertname="WorkcellBreakerOpen",alertstate="firing",severity="warning",job="workcell-agent",model="tried"}
            value: 1

  - name: Replicas' costs are added up
    interval: 1m
    input_series:
      - series: workcell_cost_usd_total{job="workcell-agent",instance="a",model="m"}
        values: 0+1x70
      - series: workcell_cost_usd_total{job="workcell-agent",instance="b",model="m"}
        values: 0+1x70
    promql_expr_test:
      - expr: ALERTS{alertname="WorkcellSpendingHigh",alertstate="firing"}
        eval_time: 50m
        exp_samples: []
      - expr: ALERTS{alertname="WorkcellSpendingHigh",alertstate="firing"}
        eval_time: 60m
        exp_samples:
          - labels: ALERTS{alertname="WorkcellSpendingHigh",alertstate="firing",severity="warning",job="workcell-agent"}
            value: 1

  - name: One sidecar of two is nearly full
    interval: 1m
    input_series:
      - series: workcell_sandboxes{job="workcell-sandbox",instance="s"}
        values: 120x20
      - series: workcell_sandboxes{job="workcell-sandbox",instance="t"}
        values: 64x20
      - series: workcell_max_sandboxes{job="workcell-sandbox",instance="s"}
        values: 128x20
      - series: workcell_max_sandboxes{job="workcell-sandbox",instance="t"}
        values: 128x20
    promql_expr_test:
      - expr: ALERTS{alertname="WorkcellSandboxesNearlyFull",alertstate="firing"}
        eval_time: 9m
        exp_samples: []
      - expr: ALERTS{alertname="WorkcellSandboxesNearlyFull",alertstate="firing"}
        eval_time: 11m
        exp_samples:
          - labels: ALERTS{alertname="WorkcellSandboxesNearlyFull",alertstate="firing",severity="warning",job="workcell-sandbox",instance="s"}
            value: 1

  - name: The host's limits count, and a command's own don't
    interval: 1m
    input_series:
      - series: workcell_sandbox_limit_hits_total{job="workcell-sandbox",instance="s",limit="HOST_DISK_LOW"}
        values: 0x4 1x10
      - series: workcell_sandbox_limit_hits_total{job="workcell-sandbox",instance="s",limit="TIMEOUT"}
        values: 0+1x15
    promql_expr_test:
      - expr: ALERTS{alertname="WorkcellSandboxHostLow",alertstate="firing"}
        eval_time: 4m
        exp_samples: []
      - expr: ALERTS{alertname="WorkcellSandboxHostLow",alertstate="firing"}
        eval_time: 6m
        exp_samples:
          - labels: ALERTS{alertname="WorkcellSandboxHostLow",alertstate="firing",severity="warning",job="workcell-sandbox",instance="s",limit="HOST_DISK_LOW"}
            value: 1

  - name: The backlog grows
    interval: 1m
    input_series:
      - series: workcell_webhook_backlog{job="workcell-agent",instance="a"}
        values: 0+200x30
    promql_expr_test:
      - expr: ALERTS{alertname="WorkcellWebhookBacklog",alertstate="firing"}
        eval_time: 20m
        exp_samples: []
      - expr: ALERTS{alertname="WorkcellWebhookBacklog",alertstate="firing"}
        eval_time: 22m
        exp_samples:
          - labels: ALERTS{alertname="WorkcellWebhookBacklog",alertstate="firing",severity="warning",job="workcell-agent"}
            value: 1

  - name: A dropped event counts, and a retry doesn't
    interval: 1m
    input_series:
      - series: workcell_webhook_events_total{job="workcell-agent",instance="a",outcome="dropped"}
        values: 0x4 1x10
      - series: workcell_webhook_events_total{job="workcell-agent",instance="a",outcome="failed"}
        values: 0+1x15
    promql_expr_test:
      - expr: ALERTS{alertname="WorkcellWebhookDropping",alertstate="firing"}
        eval_time: 4m
        exp_samples: []
      - expr: ALERTS{alertname="WorkcellWebhookDropping",alertstate="firing"}
        eval_time: 6m
        exp_samples:
          - labels: ALERTS{alertname="WorkcellWebhookDropping",alertstate="firing",severity="critical",job="workcell-agent"}
            value: 1
