dataset: {_target_: ../workloads.py:Features, latency_ms: 2}
step: {sleep_ms: 25}
loader:
  batch_sampler: {_target_: ../workloads.py:Episodes, ways: 5, shots: 6, episodes: 500}
search:
  num_workers: [0, 2, 3, 4]  # listed, to vouch that the sampler may draw its episodes earlier
