# The batches and the rate of the PyTorch baseline: see compare.py. Nothing else here applies to it.
run_dir: runs/baseline
data:
  train: data/train
batch:
  size: 64
  per_speaker: null
  frames: 200
optim:
  lr: 0.003
train:
  steps: 400
