command: python train.py 400
