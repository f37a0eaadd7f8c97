# The reference recipe: an x-vector on a quarter softmax and three quarters DPLDA, with the rate halved
# whenever the dev loss stops falling. The dev set holds other utterances of the training speakers.
run_dir: runs/dplda
data:
  train: data/train
  dev: data/dev
model:
  name: xvector
batch:
  size: 300 # 150 speakers
  per_speaker: 2
  frames: [200, 400]
loss:
  multiclass: {weight: 0.25, kind: softmax}
  dplda: {weight: 0.75, p_target: 0.0075}
optim:
  name: sgd
  lr: 0.1
  clip: 1
  schedule: plateau
  warmup: 0.002
  patience: 3
  final_lr: 0.0005
train:
  steps: 100000 # At most: the run ends when the rate falls below final_lr.
  check_every: 500
  final: best
