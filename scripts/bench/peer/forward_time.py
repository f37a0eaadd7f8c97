"""Time the forward pass on one thread, over the utterance lengths on standard input; print frames a second.

These networks take no padding, so whole utterances go one at a time. Batches of equal crops show what
batching could give. The input is already in memory.
"""

import argparse
import itertools
import json
import sys
import time
from collections.abc import Callable

import torch
from nets import NETS

BATCH, FRAMES = 8, 400
SECONDS = 1.5


def rate(net: torch.nn.Module, shapes: list[tuple[int, int]], clock: Callable[[], float]) -> float:
    frames, seconds = 0, 0.0
    with torch.inference_mode():
        net(torch.randn(*shapes[-1], 80))
        for rows, length in itertools.cycle(shapes):
            x, start = torch.randn(rows, length, 80), clock()
            net(x)
            frames, seconds = frames + rows * length, seconds + clock() - start
            if seconds > SECONDS:
                break
    return frames / seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=NETS, default="xvector")
    parser.add_argument("--clock", choices=["perf_counter", "process_time"], default="perf_counter")
    args = parser.parse_args()
    network, now = NETS[args.model]().eval(), getattr(time, args.clock)
    torch.set_num_threads(1)
    whole = [(1, length) for length in json.load(sys.stdin)]
    print(json.dumps({"single": rate(network, whole, now), "batched": rate(network, [(BATCH, FRAMES)], now)}))
