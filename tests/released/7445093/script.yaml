command: python train.py 1000
search: {num_workers: [0, 3]}
