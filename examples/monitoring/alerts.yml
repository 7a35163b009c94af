groups:
  - name: tokenmill
    rules:
      - alert: TokenmillDown
        expr: up{job="tokenmill"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} does not answer."}

      - alert: TokenmillModelFailed
        expr: tokenmill:model_state{state="Failed"} == 1
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.model_name }} has failed. /model_states has the cause."}

      - alert: TokenmillStalled
        expr: vllm:num_requests_running + vllm:num_requests_waiting > 0 and rate(vllm:iteration_tokens_total_count[2m]) == 0
        for: 3m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.model_name }} has requests and takes no step. It is paused or stuck."}

      - alert: TokenmillRequestsFail
        expr: increase(vllm:request_success_total{finished_reason="error"}[10m]) > 0
        labels: {severity: warning}
        annotations: {summary: "Requests to {{ $labels.model_name }} fail in the engine. The log has the cause."}

      - alert: TokenmillOverloaded
        expr: rate(vllm:admission_rejections_total[2m]) > 0
        for: 3m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model_name }} has a full queue, and answers 503. Add a replica."}

      - alert: TokenmillCacheTooSmall
        expr: rate(vllm:num_preemptions_total[5m]) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.model_name }} preempts requests. Raise --kv-cache-memory-bytes."}

      # Set the seconds to what your users will wait.
      - alert: TokenmillSlowFirstToken
        expr: histogram_quantile(0.9, rate(vllm:time_to_first_token_seconds_bucket[5m])) > 20
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "A tenth of the requests to {{ $labels.model_name }} wait over 20 s for a token."}
