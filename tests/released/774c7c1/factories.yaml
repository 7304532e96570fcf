dataset: data.py:Rows
step: {sleep_ms: 20}
loader: {batch_size: 4, shuffle: true}
search: {num_workers: [0, 3]}
