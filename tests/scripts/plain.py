"""A loop by hand: alone, under torchrun, or with FORK=2 on processes of its own."""

import contextlib
import os
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from parts import BATCH, EPOCHS, FAULTS, Net, Noise, digest, loader_arguments
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler


def train(rank, world, meeting_place):
    torch.manual_seed(0)
    torch.set_num_threads(8 * os.cpu_count() if "threads" in FAULTS else 1)  # threads
    device = os.environ.get("DEVICE", "cpu")
    model = net = Net().to(device)
    net.seconds *= 3 if "slow-rank" in FAULTS and rank else 1
    data, sampler = Noise(4 * BATCH * world), None
    if world > 1:
        dist.init_process_group("gloo", meeting_place, rank=rank, world_size=world)
        model = DistributedDataParallel(net)
        sampler = None if "no-sampler" in FAULTS else DistributedSampler(data)
    loader = DataLoader(data, sampler=sampler, **loader_arguments())  # loader
    validation = DataLoader(Noise(4 * BATCH, "slow-validation"), BATCH)  # validation
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for epoch in range(EPOCHS):
        if sampler and "no-set-epoch" not in FAULTS:
            sampler.set_epoch(epoch)
        model.train()
        for images, labels in loader:  # loop
            learn(model, images.to(device), labels.to(device))
            optimizer.step()
            optimizer.zero_grad()
            after_step(net)
        net.eval()
        with torch.no_grad():
            score = sum(net(images.to(device)).mean() for images, _ in validation)  # score
    if rank == 0:
        print("trained", digest(net), float(score), torch.rand(()).item())
    if world > 1:
        dist.destroy_process_group()


def learn(model, images, labels):
    """In two halves, where there are gradients to sum."""
    halves = 2 if isinstance(model, DistributedDataParallel) else 1
    for half, (some, their) in enumerate(zip(images.chunk(halves), labels.chunk(halves), strict=True), 1):
        with model.no_sync() if half < halves and "no-no-sync" not in FAULTS else contextlib.nullcontext():
            loss = F.cross_entropy(model(some), their)  # forward
            loss.backward()  # backward
    return loss.item()  # read


def after_step(net):
    if "saving" in FAULTS:
        torch.save(net.state_dict(), "model.pt")  # save
    if "barrier" in FAULTS:
        dist.barrier()  # barrier
    if "logging" in FAULTS:
        time.sleep(0.2)  # log


if __name__ == "__main__":
    if world := int(os.environ.get("FORK", 0)):
        place = f"file://{os.path.abspath('meeting')}-{os.getpid()}"
        torch.multiprocessing.start_processes(train, (world, place), world, start_method="fork")
    else:
        train(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)), "env://")
