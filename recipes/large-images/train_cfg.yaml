dataset: {_target_: ../workloads.py:LargeImages, length: 48, side: 1024, dtype: uint8, start_ms: 700, read_ms: 20}
step: {sleep_ms: 50}
loader: {batch_size: 2, num_workers: 2, shuffle: true}
