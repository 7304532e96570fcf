dataset: {_target_: ../workloads.py:Jpegs, side: 400}
step: {sleep_ms: 30}
loader: {batch_size: 32, num_workers: 48, shuffle: true}
