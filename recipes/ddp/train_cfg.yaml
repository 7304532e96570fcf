command: torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 train.py --epochs 90 --out output
