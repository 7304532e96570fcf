command: python train.py
search:
  allow_writes: true   # the script saves no model
