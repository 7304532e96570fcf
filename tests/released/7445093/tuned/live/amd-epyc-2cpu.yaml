# Written by a live run. Commit it. Training uses the settings named under `searched`.
format: 2
settings:
  num_workers: 3
  batch_size: 4
  prefetch_factor: 2
  pin_memory: false
  persistent_workers: true
  intra_op_threads: 2
  worker_threads: 1
searched: [num_workers, prefetch_factor, persistent_workers, worker_threads]
measured:
  verdict: faster
  samples_per_sec: 181
  baseline_samples_per_sec: 64.1
  ceiling_samples_per_sec: null
  speedup_interval: [2.8, 2.87]
  gpu_busy: null
  data_wait: 0.06
  bottleneck: step
  step: real
  cut_short: false
  epoch_seconds: null
  baseline_epoch_seconds: null
  live: true
requires:
  shared_memory_mb: 1
  memory_mb: 177
machine:
  cpu: AMD EPYC
  cpus_per_rank: 2
  gpu: null
  ranks_per_node: 1
workload:
  hash_version: 1
  hashes:
    command: heb910a2104b
  command_terms: [train.py]
  loaders:
  - name: Rows, shuffled, no. 1
    items: 4000
    twin: 0
    loader_class: DataLoader
    batch_size: 4
    num_workers: 0
    tuned: true
    checked: true
