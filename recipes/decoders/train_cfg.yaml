dataset:
  _target_: ../pictures.py:Pictures
  decoder: ${choice:decoder}
  side: 512
step: {_target_: ../pictures.py:accelerator, milliseconds: 10}
loader: {batch_size: 32, num_workers: 2, shuffle: true}
search:
  choices:
    decoder:
      values: [pillow, opencv, torchvision, turbojpeg, pillow_simd]
      tolerance: 2    # of 255: decoders may round differently
