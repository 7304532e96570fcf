# Written by `autotune search`. Commit it. Training uses the settings named under `searched`.
format: 2
settings:
  num_workers: 2
  batch_size: 4
  prefetch_factor: 2
  pin_memory: false
  persistent_workers: false
  intra_op_threads: 2
  worker_threads: 1
searched: [num_workers, prefetch_factor, persistent_workers, intra_op_threads, worker_threads]
boost:
  handover: pooled
  heap: kept
  collector: frozen
choices:
  reader: quick
measured:
  verdict: faster
  samples_per_sec: 737
  baseline_samples_per_sec: 86.6
  ceiling_samples_per_sec: 783
  speedup_interval: [7.85, 9.22]
  gpu_busy: null
  data_wait: 0.06
  bottleneck: step
  step: sleep
  cut_short: false
  epoch_seconds: null
  baseline_epoch_seconds: null
  plain_samples_per_sec: 669
findings:
- 'The step is the limit. No loader, however fast, can gain more than 6%: the loop waits for data 6% of the time.'
requires:
  shared_memory_mb: 1
  memory_mb: 20
machine:
  cpu: AMD EPYC
  cpus_per_rank: 2
  gpu: null
  ranks_per_node: 1
workload:
  hash_version: 1
  hashes:
    dataset: hb9ec7edd6b2
    loader.batch_size: h4b227777d4d
    loader.shuffle: hb5bea41b6c6
    search.choices: h6d76b11fdc2
    step: ha19a1584344
  loader: Rows, shuffled, no. 1
  loader_items: 4000
  loaders:
  - name: Rows, shuffled, no. 1
    items: 4000
    twin: 0
    loader_class: DataLoader
    batch_size: 4
    num_workers: 0
    shape: [2]
    samples_per_sec: 737
    tuned: true
    checked: true
