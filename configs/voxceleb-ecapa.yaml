# VoxCeleb2 after WeSpeaker's recipe, with the DPLDA head added. It has not been run at this scale, so the
# rates are a starting point. docs/voxceleb.md makes the data directories.
run_dir: runs/voxceleb-ecapa
data:
  train: data/train
  dev: data/dev
augment: # Without a source, noise and room responses are generated.
  speeds: [0.9, 1.1]
  reverb: {probability: 0.3}
  noise: {probability: 0.2}
  babble: {probability: 0.1}
model:
  name: ecapa
  width: 512
batch:
  size: 512
  group: 32 # Up to 16 ranks, with the same result on any number.
  frames: 200
loss:
  multiclass: {weight: 0.9, kind: aam, margin: 0.2, margin_ramp: [0.13, 0.27]}
  dplda: {weight: 0.1}
optim:
  name: sgd
  lr: 0.8
  final_lr: 0.0004
  weight_decay: 1e-5 # The class loss is divided by ln(classes), about 10.
  clip: 1
  schedule: exponential
train:
  epochs: 150
  check_every: 2000
  checkpoint_every: 2000
  final: average
parallel:
  strategy: sharded
