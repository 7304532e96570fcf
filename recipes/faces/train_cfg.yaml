dataset: ../workloads.py:PackedFaces
step: {sleep_ms: 15}
loader: {batch_size: 16, num_workers: 4, shuffle: true}
