# Adapts the model of train.init to a few hours of your own speech. The network and the front end are that
# model's. Set data.dev to other speakers to learn whether it helped. See docs/fine-tuning.md.
run_dir: runs/fine-tune
data:
  train: data/train
batch:
  size: 24
  per_speaker: null
  frames: 200
loss:
  multiclass: {weight: 2, kind: aam, margin: 0.35, margin_ramp: [0, 0], start: means}
  distillation: {weight: 1}
  dplda: {weight: 0}
optim:
  name: adamw
  lr: 0.0001
  weight_decay: 0
  schedule: cosine
  warmup: 0.1
  freeze_statistics: true
  # Only the layers after pooling learn, which is the safe choice. For audio that is unlike what the model
  # was trained on, set this to 1 and compare.
  lr_scale: {frames: 0}
train:
  init: models/campplus
  steps: 100
