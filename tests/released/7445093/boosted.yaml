dataset: data.py:tensors
step: {sleep_ms: 1}
loader: {batch_size: 1024, shuffle: true}
