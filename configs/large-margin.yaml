# A short second stage after any VoxCeleb recipe: longer crops, a wider margin and a low rate.
# The network and the front end are those of train.init. It has not been run at this scale.
run_dir: runs/voxceleb-large-margin
data:
  train: data/train
  dev: data/dev
augment:
  reverb: {probability: 0.3}
  noise: {probability: 0.2}
  babble: {probability: 0.1}
batch:
  size: 512
  group: 32
  frames: 600
loss:
  multiclass: {weight: 0.9, kind: aam, margin: 0.5, margin_ramp: [0, 0]}
  dplda: {weight: 0.1}
optim:
  name: sgd
  lr: 0.0008
  final_lr: 0.0002
  weight_decay: 1e-5
  clip: 1
  schedule: exponential
train:
  init: runs/voxceleb-xvector
  epochs: 5
  check_every: 2000
  checkpoint_every: 2000
parallel:
  strategy: sharded
