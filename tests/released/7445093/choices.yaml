dataset: {_target_: "data.py:Rows", reader: "${choice:reader}"}
step: {sleep_ms: 5}
loader: {batch_size: 4, shuffle: true}
search:
  num_workers: [0, 2]
  choices:
    reader: [slow, quick]
