"""Keras on torch, fitted to a DataLoader."""

import os

from common import BATCH, EPOCHS, SIZE, WORKERS, EpochLog, Photos
from torch.utils.data import DataLoader

os.environ["KERAS_BACKEND"] = "torch"

import keras

if __name__ == "__main__":
    keras.utils.set_random_seed(0)
    layers = (
        keras.layers.Permute((2, 3, 1)),
        keras.layers.Conv2D(8, 4, 4),
        keras.layers.Flatten(),
        keras.layers.Dense(10),
    )
    model, log = keras.Sequential([keras.Input((3, SIZE, SIZE)), *layers]), EpochLog()
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    logging = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, logs: (log.add(logs["loss"]), log.end_epoch()))
    loader = DataLoader(Photos(), BATCH, shuffle=True, num_workers=WORKERS)
    model.fit(loader, epochs=EPOCHS, verbose=0, callbacks=[logging])
