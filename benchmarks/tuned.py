"""The stock script with every trick that is a setting. `lineup` adds those that are environment variables."""

import os

import torch
from peer import PROCESSES, RANK, take_device, train
from stock import adamw, arguments, autocast, cross_entropy, loader_and_model


def main():
    args, cuda = arguments(), torch.cuda.is_available()
    if not cuda:
        cpus = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cpus[len(cpus) * RANK // PROCESSES : len(cpus) * (RANK + 1) // PROCESSES])
        torch._dynamo.config.optimize_ddp = False  # it cuts the graph, for an overlap that has no core here
    device = take_device()
    loader, model = loader_and_model(args)
    model.to(device, memory_format=torch.channels_last)
    (model.backbone if args.freeze else model).compile(mode="reduce-overhead" if cuda else None)
    if PROCESSES > 1:
        model = torch.nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, broadcast_buffers=False
        )

    def loss_of(batch):
        inputs, targets = (part.to(device, non_blocking=True) for part in batch)
        with autocast(device, args):
            return cross_entropy(model(inputs.contiguous(memory_format=torch.channels_last)), targets)

    train(loss_of, loader, adamw(model, args, fused=True), args)


if __name__ == "__main__":
    main()
