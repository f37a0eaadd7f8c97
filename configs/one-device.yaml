# For a few hours of speech from about a hundred speakers. docs/accuracy.md shows what each part adds.
run_dir: runs/small-corpus
data:
  train: data/train
features:
  # Keeps each utterance's long-term spectrum, which reflects the voice but also the microphone and the
  # room. If speakers will be recognised on other devices than they enrol on, compare with `crop`.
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
