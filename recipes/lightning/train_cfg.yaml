command: python train.py --epochs 90 --out output
