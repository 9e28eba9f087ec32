"""What every ordinary training script here does: take a device, join the other processes, note its steps."""

import itertools
import os

import torch
import torch.distributed as dist
from reporting import report

RANK, PROCESSES = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def take_device():
    cuda = torch.cuda.is_available()
    device = torch.device(f"cuda:{RANK}" if cuda else "cpu")
    if cuda:
        torch.cuda.set_device(device)
    if PROCESSES > 1:
        dist.init_process_group("nccl" if cuda else "gloo")
    return device


def note_step(step, args):
    if step % args.log_every == 0 and RANK == 0:
        report("stepped", images=step * args.batch_size)


def train(loss_of, loader, optimizer, args, after_step=lambda step: None):
    """Until it is killed."""
    for step, batch in enumerate(itertools.chain.from_iterable(itertools.repeat(loader)), 1):
        loss = loss_of(batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        note_step(step, args)
        after_step(step)
