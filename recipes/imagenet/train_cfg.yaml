dataset: {_target_: ../workloads.py:Jpegs, side: 400, length: 8000}
step: ../workloads.py:cpu_training
loader: {batch_size: 32, num_workers: 16, shuffle: true}
