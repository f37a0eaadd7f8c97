"""Train the x-vector in plain PyTorch with WeSpeaker's loss and schedules, and embed utterances with it.

`scripts/baseline.py` starts this. Pickles arrive on standard input: each step's features and labels, and
then a list of utterances. Their embeddings go to standard output.
"""

import argparse
import math
import pickle
import sys

import torch
from nets import XVector
from torch import Tensor, nn

SCALE, MARGIN, FINAL_RATE = 32, 0.2, 5e-5
WARM_UP, MARGIN_RAMP = 0.04, (0.13, 0.27)
"""As shares of the run."""


def rate_at(progress: float, peak: float) -> float:
    return peak * (FINAL_RATE / peak) ** progress * min(progress / WARM_UP, 1)


def margin_at(progress: float) -> float:
    first, last = MARGIN_RAMP
    return MARGIN if progress >= last else MARGIN * (1 - 0.001 ** max((progress - first) / (last - first), 0))


def aam_loss(embeddings: Tensor, classes: Tensor, labels: Tensor, margin: float) -> Tensor:
    cosines = nn.functional.normalize(embeddings) @ nn.functional.normalize(classes).T
    own = cosines.gather(1, labels[:, None])
    turned = own * math.cos(margin) - (1 - own**2).clamp(min=1e-12).sqrt() * math.sin(margin)
    own = torch.where(own > -math.cos(margin), turned, own - 1 + math.cos(margin))
    return nn.functional.cross_entropy(SCALE * cosines.scatter(1, labels[:, None], own), labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "bins", "classes", "steps", "seed", "threads":
        parser.add_argument(name, type=int)
    parser.add_argument("rate", type=float)
    parser.add_argument("precision", choices=["float32", "bfloat16"])
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(args.seed)
    net = XVector(args.bins)
    classes = nn.Parameter(nn.init.xavier_uniform_(torch.empty(args.classes, XVector.dim)))
    optimizer = torch.optim.SGD([*net.parameters(), classes], momentum=0.9, nesterov=True, weight_decay=1e-4)
    for step in range(1, args.steps + 1):
        features, labels = map(torch.tensor, pickle.load(sys.stdin.buffer))
        with torch.autocast("cpu", torch.bfloat16, args.precision == "bfloat16"):
            embeddings = net(features)
        optimizer.param_groups[0]["lr"] = rate_at(step / args.steps, args.rate)
        optimizer.zero_grad()
        aam_loss(embeddings.float(), classes, labels.long(), margin_at(step / args.steps)).backward()
        optimizer.step()
    net.eval()
    with torch.inference_mode():
        rows = [net(torch.tensor(features)[None])[0].numpy() for features in pickle.load(sys.stdin.buffer)]
    pickle.dump(rows, sys.stdout.buffer)


if __name__ == "__main__":
    main()
