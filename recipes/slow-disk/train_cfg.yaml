dataset: {_target_: ../workloads.py:Features, latency_ms: 4, mb_per_sec: 12, length: 20000}
step: {sleep_ms: 10}
loader: {batch_size: 16, num_workers: 1, shuffle: true}
search: {cache: all}
