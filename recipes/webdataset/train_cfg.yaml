command: python train.py
search:
  writable: [data/]   # the script writes its shards on first use
