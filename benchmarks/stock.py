"""An ordinary PyTorch training script: the peer to beat.

It runs as one process, or under torchrun with DistributedDataParallel, and prints its images a second.
"""

import argparse
import itertools
import json
import os
import time

import timm
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler
from torchvision import datasets, transforms

WARM_UP_STEPS = 3


def cifarnet(classes: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(3, 64, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2), nn.LocalResponseNorm(9, alpha=0.001)),
        *(nn.Conv2d(64, 64, 5, padding=2), nn.ReLU(), nn.LocalResponseNorm(9, alpha=0.001), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(4096, 384), nn.ReLU(), nn.Dropout(0.5)),
        *(nn.Linear(384, 192), nn.ReLU(), nn.Linear(192, classes)),
    )


def augmentation(model: str) -> transforms.Compose:
    """What abreast does by default for this model."""
    if model == "cifarnet":
        crop = transforms.RandomCrop(32, padding=4)
        normalise = transforms.Normalize((0.5,) * 3, (0.25,) * 3)
    else:
        crop = transforms.RandomResizedCrop(
            224, (0.35, 1), interpolation=transforms.InterpolationMode.BICUBIC
        )
        normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    return transforms.Compose([crop, transforms.RandomHorizontalFlip(), transforms.ToTensor(), normalise])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model", required=True)
    parser.add_argument("--freeze", choices=["backbone"])
    for name in ("--batch-size", "--steps", "--workers"):
        parser.add_argument(name, type=int, required=True)
    args = parser.parse_args()

    rank, processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    cuda = torch.cuda.is_available()
    device = torch.device(f"cuda:{rank}" if cuda else "cpu")
    if cuda:
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    if processes > 1:
        dist.init_process_group("nccl" if cuda else "gloo")

    images = datasets.ImageFolder(args.data, augmentation(args.model))
    loader = DataLoader(
        images,
        args.batch_size // processes,
        sampler=DistributedSampler(images, processes, rank),
        num_workers=args.workers,
        persistent_workers=args.workers > 0,
        pin_memory=cuda,
        drop_last=True,
    )
    if args.model == "cifarnet":
        model = cifarnet(len(images.classes))
    else:
        model = timm.create_model(args.model, pretrained=True, num_classes=len(images.classes))
    if args.freeze:
        model.requires_grad_(False).eval()
        model.get_classifier().requires_grad_(True)
    model.to(device)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 5e-4)
    if processes > 1:
        model = nn.parallel.DistributedDataParallel(model)

    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for step, (inputs, targets) in enumerate(itertools.islice(batches, args.steps), 1):
        outputs = model(inputs.to(device, non_blocking=True))
        loss = F.cross_entropy(outputs, targets.to(device, non_blocking=True), label_smoothing=0.1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step == WARM_UP_STEPS:
            loss.item()
            began = time.perf_counter()
    loss.item()
    speed = (args.steps - WARM_UP_STEPS) * args.batch_size / (time.perf_counter() - began)
    if rank == 0:
        print(json.dumps({"images_per_second": speed}))
    if processes > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
