# The same loader as a factory, for load_tuned_loader(config="factory.yaml").
dataset: {_target_: train.py:Pictures, length: 1600, latency_ms: 6}
step: {sleep_ms: 20}
loader:
  _target_: timm.data.create_loader
  input_size: 32
  is_training: true
  device: {_target_: torch.device, _args_: [cpu]}
  batch_size: 16
  num_workers: 1
