command: python train.py --normalise {normalise}
search:
  writable: [../data]    # where the pictures are drawn on first use
  choices:
    normalise: {values: [workers, step], changes_data: true}    # the batches are then bytes
