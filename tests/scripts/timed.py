"""Prints the wall and processor seconds of a step, without sleeping: timed.py MODEL STEPS."""

import json
import sys
import time

import torch
import torch.nn.functional as F
import torchvision
from parts import digest
from torch.utils.data import DataLoader, TensorDataset

name, steps = sys.argv[1], int(sys.argv[2])
torch.manual_seed(0)
torch.set_num_threads(1)
if name == "linear":
    model, images = torch.nn.Linear(4, 2), torch.rand(2 * steps, 4)
else:
    model, images = torchvision.models.get_model(name, num_classes=2), torch.rand(2 * steps, 3, 32, 32)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
times = []
for batch, labels in DataLoader(TensorDataset(images, torch.arange(len(images)) % 2), 2, shuffle=True):
    loss = F.cross_entropy(model(batch), labels)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    loss.item()
    times.append((time.perf_counter(), time.process_time()))
wall, processor = ((last - first) / (steps - 2) for first, last in zip(times[1], times[-1], strict=True))
print(json.dumps({"wall": wall, "processor": processor, "weights": digest(model)}))
