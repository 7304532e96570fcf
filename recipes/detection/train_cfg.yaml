name: detection
command: python train.py --epochs 90
search:
  budget: 2m
