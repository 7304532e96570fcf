# Written by `autotune search`. Commit it. Training uses the settings named under `searched`.
format: 2
settings:
  num_workers: 3
  batch_size: 4
  prefetch_factor: 2
  pin_memory: false
  persistent_workers: false
  intra_op_threads: 2
  worker_threads: 1
searched: [num_workers, prefetch_factor, persistent_workers, intra_op_threads, worker_threads]
measured:
  verdict: faster
  samples_per_sec: 184
  baseline_samples_per_sec: 64.5
  ceiling_samples_per_sec: 194
  speedup_interval: [2.78, 2.91]
  gpu_busy: null
  data_wait: 0.05
  bottleneck: step
  step: real
  cut_short: false
  epoch_seconds: 21.8
  baseline_epoch_seconds: 62
findings:
- 'The step is the limit. No loader, however fast, can gain more than 6%: the loop waits for data 6% of the time.'
requires:
  shared_memory_mb: 1
  memory_mb: 43
machine:
  cpu: AMD EPYC
  cpus_per_rank: 2
  gpu: null
  ranks_per_node: 1
workload:
  hash_version: 1
  hashes:
    command: h6bb18d84f3a
  loader: Rows, shuffled, no. 1
  loader_items: 4000
  command_terms: [train.py]
  loaders:
  - name: Rows, shuffled, no. 1
    items: 4000
    twin: 0
    loader_class: DataLoader
    batch_size: 4
    num_workers: 0
    shape: [2]
    samples_per_sec: 184
    tuned: true
    checked: true
