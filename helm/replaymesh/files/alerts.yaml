groups:
  - name: replaymesh
    rules:
      - alert: ReplayMeshShardDown
        expr: up{job="replaymesh-shard"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Shard {{ $labels.namespace }}/{{ $labels.pod }} does not answer. `kubectl describe rb` says why."
      - alert: ReplayMeshLogFailing
        expr: replaymesh_log_healthy == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Shard {{ $labels.namespace }}/{{ $labels.pod }} cannot write to its volume, so writers wait. If it is full, raise storage.size."
      - alert: ReplayMeshBackgroundWorkFailing
        expr: replaymesh_background_healthy == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Background work of shard {{ $labels.namespace }}/{{ $labels.pod }}, such as compacting its log, keeps failing. Its log says why."
      - alert: ReplayMeshEvictingForMemory
        expr: sum by (namespace, buffer, table) (rate(replaymesh_evicted_items_total{cause="memory"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Table {{ $labels.table }} of {{ $labels.namespace }}/{{ $labels.buffer }} runs out of memory before it reaches its capacity. Raise memory or shards."
      - alert: ReplayMeshEvictingForVolume
        expr: sum by (namespace, buffer, table) (rate(replaymesh_evicted_items_total{cause="volume"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Table {{ $labels.table }} of {{ $labels.namespace }}/{{ $labels.buffer }} fills its volumes before it reaches its capacity. Raise storage.size or shards."
      - alert: ReplayMeshVolumeFailing
        expr: >-
          replaymesh_volume_healthy == 0
          or increase(replaymesh_evicted_items_total{cause="damage"}[1h]) > 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Shard {{ $labels.namespace }}/{{ $labels.pod }} cannot read or write spilled values, or has found damaged ones. Its log says which."
      - alert: ReplayMeshStalled
        expr: >-
          sum by (namespace, buffer, table) (replaymesh_waiting_clients) > 0
          and sum by (namespace, buffer, table)
          (rate(replaymesh_inserted_items_total[5m]) + rate(replaymesh_sampled_items_total[5m])) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Clients wait on table {{ $labels.table }} of {{ $labels.namespace }}/{{ $labels.buffer }}, and nothing moves. `replaymesh status` says for what."
      - alert: ReplayMeshStageUnattended
        expr: >-
          sum by (namespace, buffer, table, stage) (replaymesh_stage_waiting_items) > 0
          and sum by (namespace, buffer, table, stage) (replaymesh_stage_claimed_items) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Items wait at stage {{ $labels.stage }} of table {{ $labels.table }} of {{ $labels.namespace }}/{{ $labels.buffer }}, and none is claimed. Check its workers, and see `replaymesh status`."
      - alert: ReplayMeshDroppingForAttempts
        expr: sum by (namespace, buffer, table) (rate(replaymesh_evicted_items_total{cause="attempts"}[15m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "Table {{ $labels.table }} of {{ $labels.namespace }}/{{ $labels.buffer }} keeps dropping items for maxAttempts. Its workers fail, or their leases are too short."
      - alert: ReplayMeshHandoverStuck
        expr: >-
          sum by (namespace, buffer) (replaymesh_handover_active) > 0
          unless sum by (namespace, buffer) (rate(replaymesh_moved_items_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The resize of {{ $labels.namespace }}/{{ $labels.buffer }} moves no items. Check that all its shards are up and have room."
      - alert: ReplayMeshDataLost
        expr: replaymesh_operator_data_lost > 0
        labels: {severity: critical}
        annotations:
          summary: "A shard of {{ $labels.buffer_namespace }}/{{ $labels.buffer_name }} has started without its data. `kubectl describe rb` says how many items went."
      - alert: ReplayMeshBackupFailed
        expr: replaymesh_operator_backup_failed > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The last backup of {{ $labels.buffer_namespace }}/{{ $labels.buffer_name }} has failed. `kubectl describe rb` says why."
      - alert: ReplayMeshBufferNotReady
        expr: replaymesh_operator_buffers{state="not_ready"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Some buffers are not ready. `kubectl get rb --all-namespaces -o wide` says which, and why."
      - alert: ReplayMeshOperatorFailing
        expr: rate(replaymesh_operator_reconciles_total{result="error"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The operator's passes keep failing: see its log. Actors and learners are not affected."
      - alert: ReplayMeshOperatorDown
        expr: absent(up{job="replaymesh-operator"} == 1)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The operator is down, so edits to buffers wait. Actors and learners are not affected."
