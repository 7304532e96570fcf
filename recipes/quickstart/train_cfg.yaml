name: quickstart
dataset: data.py:make_dataset   # for your own class folders, set QUICKSTART_IMAGES
step: model.py:make_step

loader:                         # a typical guess: the baseline
  batch_size: 32
  num_workers: 8
  shuffle: true

search:
  budget: 1m
  cache: all                    # our own loading code may be cached, where it is not random
