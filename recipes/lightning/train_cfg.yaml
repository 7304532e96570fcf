command: python train.py --out {scratch}
