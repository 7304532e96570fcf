dataset:
  _target_: ../pictures.py:Pictures
  place: ${choice:place}
  side: 64
  count: 4000
step: {_target_: ../pictures.py:accelerator, milliseconds: 2}
loader: {batch_size: 64, num_workers: 2, shuffle: true}
search:
  choices:
    place: [disk, ram, preloaded]
