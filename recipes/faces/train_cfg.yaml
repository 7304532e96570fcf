dataset: {_target_: ../workloads.py:PackedFaces, length: 20000}
step: {sleep_ms: 6}
loader: {batch_size: 16, num_workers: 4, shuffle: true}
search: {cache: all}
