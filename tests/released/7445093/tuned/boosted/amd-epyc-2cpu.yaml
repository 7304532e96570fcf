# Written by `autotune search`. Commit it. Training uses the settings named under `searched`.
format: 2
settings:
  num_workers: 4
  batch_size: 1024
  prefetch_factor: 32
  pin_memory: false
  persistent_workers: false
  intra_op_threads: 2
  worker_threads: 1
searched: [num_workers, prefetch_factor, persistent_workers, intra_op_threads, worker_threads]
boost:
  num_workers: 0
  prefetch_factor: null
  indexing: batch
measured:
  verdict: faster
  samples_per_sec: 729000
  baseline_samples_per_sec: 237000
  ceiling_samples_per_sec: 950000
  speedup_interval: [1.57, 5.93]
  gpu_busy: null
  data_wait: 0.23
  bottleneck: serial
  step: sleep
  cut_short: false
  epoch_seconds: null
  baseline_epoch_seconds: null
  plain_samples_per_sec: 273000
findings:
- Loading cannot spread over the cores. With no workers the loop waits for data 23% of the time, while only 0.3 of 2 cores are busy. The training process itself spends 0.31 ms on getting each batch. Up
  to 1.3x to gain. Use larger batches or fewer tensors in each, and keep the sampler cheap.
requires:
  shared_memory_mb: 5
  memory_mb: 43
machine:
  cpu: AMD EPYC
  cpus_per_rank: 2
  gpu: null
  ranks_per_node: 1
workload:
  hash_version: 1
  hashes:
    dataset: hcdf5901594e
    loader.batch_size: he39eef82f61
    loader.shuffle: hb5bea41b6c6
    step: hd0ff5974b6a
  loader: TensorDataset, shuffled, no. 1
  loader_items: 400000
  loaders:
  - name: TensorDataset, shuffled, no. 1
    items: 400000
    twin: 0
    loader_class: DataLoader
    batch_size: 1024
    num_workers: 0
    shape: [8]
    samples_per_sec: 729000
    tuned: true
    checked: true
