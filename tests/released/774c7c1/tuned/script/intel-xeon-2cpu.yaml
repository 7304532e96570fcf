# Written by `autotune search`. Commit it. Training uses the settings named under `searched`.
format: 1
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
  samples_per_sec: 144
  baseline_samples_per_sec: 62.4
  ceiling_samples_per_sec: 180
  speedup_interval: [2.17, 2.44]
  gpu_busy: null
  data_wait: 0.19
  bottleneck: step
  step: real
  cut_short: false
requires:
  shared_memory_mb: 1
  memory_mb: 39
machine:
  cpu: Intel(R) Xeon(R) Processor @ 2.00GHz
  cpus_per_rank: 2
  gpu: null
  ranks_per_node: 1
workload:
  hash_version: 1
  hashes:
    command: h6bb18d84f3a
  loader: Rows, shuffled, no. 1
  loader_items: 4000
