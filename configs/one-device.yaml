# From nothing, on a few hours of speech, for speakers who each keep one device. See docs/accuracy.md.
run_dir: runs/one-device
data:
  train: data/train
features:
  # Keeps each utterance's long-term spectrum, which reflects the voice but also the microphone and the
  # room. If speakers will be recognised on other devices than they enrol on, use small-corpus.yaml.
  normalise: global
augment:
  speeds: [0.9, 1.1]
model:
  name: xvector
batch:
  size: 64
  per_speaker: 2
  frames: 200
loss:
  multiclass: {weight: 0.9, kind: aam, margin: 0.2}
  dplda: {weight: 0.1}
optim:
  name: sgd
  lr: 0.1
  clip: 1
  schedule: cosine
train:
  steps: 400
scoring:
  method: cosine
