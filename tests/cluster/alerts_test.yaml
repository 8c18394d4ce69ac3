# For `promtool test rules`. Each alert has a series that must fire it and one that must not.
rule_files: [../../helm/replaymesh/files/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: all is well
    interval: 1m
    input_series:
      - {series: 'up{job="replaymesh-shard", pod="a-0"}', values: 1x10 0x2 1x30}
      - {series: 'up{job="replaymesh-operator"}', values: 1x40}
      - {series: 'replaymesh_log_healthy{pod="a-0"}', values: 1x40}
      - {series: 'replaymesh_background_healthy{pod="a-0"}', values: 1x10 0x2 1x28}
      - {series: 'replaymesh_evicted_items_total{buffer="a", cause="capacity"}', values: 0+9x40}
      - {series: 'replaymesh_evicted_items_total{buffer="a", cause="memory"}', values: 0x40}
      - {series: 'replaymesh_waiting_clients{buffer="a", reason="writer_ratio"}', values: 3x40}
      - {series: 'replaymesh_inserted_items_total{buffer="a"}', values: 5x40}
      - {series: 'replaymesh_sampled_items_total{buffer="a"}', values: 0+9x40}
      - {series: 'replaymesh_waiting_clients{buffer="unused", reason="writer_ratio"}', values: 0x40}
      - {series: 'replaymesh_inserted_items_total{buffer="unused"}', values: 5x40}
      - {series: 'replaymesh_sampled_items_total{buffer="unused"}', values: 5x40}
      - {series: 'replaymesh_handover_active{buffer="a"}', values: 1x40}
      - {series: 'replaymesh_moved_items_total{buffer="a", direction="out"}', values: 0+9x40}
      - {series: 'replaymesh_stage_waiting_items{buffer="a", stage="busy", pod="a-0"}', values: 9x40}
      - {series: 'replaymesh_stage_claimed_items{buffer="a", stage="busy", pod="a-0"}', values: 0x40}
      - {series: 'replaymesh_stage_claimed_items{buffer="a", stage="busy", pod="a-1"}', values: 2x40}
      - {series: 'replaymesh_stage_waiting_items{buffer="a", stage="empty"}', values: 0x40}
      - {series: 'replaymesh_stage_claimed_items{buffer="a", stage="empty"}', values: 0x40}
      - {series: 'replaymesh_evicted_items_total{buffer="a", cause="attempts"}', values: 0x5 1x35}
      - {series: 'replaymesh_operator_buffers{state="not_ready"}', values: 0x40}
      - {series: 'replaymesh_operator_data_lost{buffer_name="a"}', values: 0x40}
      - {series: 'replaymesh_operator_backup_failed{buffer_name="a"}', values: 0x10 1x5 0x25}
      - {series: 'replaymesh_operator_buffers{state="suspended"}', values: 2x40}
      - {series: 'replaymesh_operator_reconciles_total{result="success"}', values: 0+9x40}
      - {series: 'replaymesh_operator_reconciles_total{result="error"}', values: 0x10 1x30}
    promql_expr_test:
      - expr: count_over_time(ALERTS{alertstate="firing"}[40m])
        eval_time: 40m
        exp_samples: []
  - name: all is wrong
    interval: 1m
    input_series:
      - {series: 'up{job="replaymesh-shard", pod="a-0"}', values: 0x40}
      - {series: 'up{job="replaymesh-operator"}', values: 0x40}
      - {series: 'replaymesh_log_healthy{pod="a-0"}', values: 0x40}
      - {series: 'replaymesh_background_healthy{pod="a-0"}', values: 0x40}
      - {series: 'replaymesh_evicted_items_total{buffer="a", cause="memory"}', values: 0+9x40}
      - {series: 'replaymesh_evicted_items_total{buffer="a", cause="volume"}', values: 0+9x40}
      - {series: 'replaymesh_evicted_items_total{buffer="a", cause="damage"}', values: 0x9 2x30}
      - {series: 'replaymesh_volume_healthy{pod="a-0"}', values: 0x40}
      - {series: 'replaymesh_waiting_clients{buffer="a", reason="sampler_items"}', values: 1x40}
      - {series: 'replaymesh_inserted_items_total{buffer="a"}', values: 5x40}
      - {series: 'replaymesh_sampled_items_total{buffer="a"}', values: 5x40}
      - {series: 'replaymesh_handover_active{buffer="a"}', values: 1x40}
      - {series: 'replaymesh_moved_items_total{buffer="a", direction="out"}', values: 7x40}
      - {series: 'replaymesh_stage_waiting_items{buffer="a", stage="score"}', values: 9x40}
      - {series: 'replaymesh_stage_claimed_items{buffer="a", stage="score"}', values: 0x40}
      - {series: 'replaymesh_stage_claimed_items{buffer="a", stage="generate"}', values: 2x40}
      - {series: 'replaymesh_evicted_items_total{buffer="a", cause="attempts"}', values: 0+1x40}
      - {series: 'replaymesh_operator_buffers{state="not_ready"}', values: 1x40}
      - {series: 'replaymesh_operator_data_lost{buffer_name="a"}', values: 0x39 1}
      - {series: 'replaymesh_operator_backup_failed{buffer_name="a"}', values: 1x40}
      - {series: 'replaymesh_operator_reconciles_total{result="error"}', values: 0+9x40}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 40m
        exp_samples:
          - {labels: '{alertname="ReplayMeshShardDown"}', value: 1}
          - {labels: '{alertname="ReplayMeshLogFailing"}', value: 1}
          - {labels: '{alertname="ReplayMeshBackgroundWorkFailing"}', value: 1}
          - {labels: '{alertname="ReplayMeshEvictingForMemory"}', value: 1}
          - {labels: '{alertname="ReplayMeshEvictingForVolume"}', value: 1}
          - {labels: '{alertname="ReplayMeshVolumeFailing"}', value: 2}
          - {labels: '{alertname="ReplayMeshStalled"}', value: 1}
          - {labels: '{alertname="ReplayMeshStageUnattended"}', value: 1}
          - {labels: '{alertname="ReplayMeshDroppingForAttempts"}', value: 1}
          - {labels: '{alertname="ReplayMeshHandoverStuck"}', value: 1}
          - {labels: '{alertname="ReplayMeshDataLost"}', value: 1}
          - {labels: '{alertname="ReplayMeshBackupFailed"}', value: 1}
          - {labels: '{alertname="ReplayMeshBufferNotReady"}', value: 1}
          - {labels: '{alertname="ReplayMeshOperatorFailing"}', value: 1}
          - {labels: '{alertname="ReplayMeshOperatorDown"}', value: 1}
