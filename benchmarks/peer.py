"""What every ordinary training script here does: take a device, join the other processes, time its steps."""

import itertools
import json
import os
import time

import torch
import torch.distributed as dist

WARM_UP_STEPS = 3
RANK, PROCESSES = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def take_device():
    cuda = torch.cuda.is_available()
    device = torch.device(f"cuda:{RANK}" if cuda else "cpu")
    if cuda:
        torch.cuda.set_device(device)
    if PROCESSES > 1:
        dist.init_process_group("nccl" if cuda else "gloo")
    return device


def train(loss_of, loader, optimizer, steps, batch_size, warm_up=WARM_UP_STEPS):
    """Prints the images a second after warming up."""
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for step, batch in enumerate(itertools.islice(batches, steps), 1):
        loss = loss_of(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == warm_up:
            loss.item()
            began = time.perf_counter()
    loss.item()
    if RANK == 0:
        print(
            json.dumps({"images_per_second": (steps - warm_up) * batch_size / (time.perf_counter() - began)})
        )
    if PROCESSES > 1:
        dist.destroy_process_group()
