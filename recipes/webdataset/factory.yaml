# The same loader as a factory, for load_tuned_loader(config="factory.yaml").
dataset: train.py:make_dataset
step: {sleep_ms: 20}
loader: {_target_: webdataset.WebLoader, batch_size: null, num_workers: 1}
