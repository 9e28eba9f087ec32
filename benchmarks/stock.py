"""An ordinary PyTorch training script: the peer to beat.

It runs as one process, or under torchrun with DistributedDataParallel, and prints its images a second.
With --tuned it has every trick that is a setting.
"""

import argparse

import timm
import torch
import torch.nn.functional as F
from peer import PROCESSES, RANK, WARM_UP_STEPS, take_device, train
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler
from torchvision import datasets, transforms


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
    parser.add_argument("--pretrained", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--tuned", action="store_true")
    args = parser.parse_args()

    device = take_device()
    cuda = torch.backends.cudnn.benchmark = device.type == "cuda"
    layout = torch.channels_last if args.tuned else torch.contiguous_format
    images = datasets.ImageFolder(args.data, augmentation(args.model))
    # A small data set is passed over many times in an epoch, or the workers would run dry at each end.
    passes = -(-args.steps * args.batch_size // len(images)) if cuda else 1
    stream = ConcatDataset([images] * passes)
    loader = DataLoader(
        stream,
        args.batch_size // PROCESSES,
        sampler=DistributedSampler(stream, PROCESSES, RANK),
        num_workers=args.workers,
        persistent_workers=args.workers > 0,
        pin_memory=cuda,
        drop_last=True,
    )
    if args.model == "cifarnet":
        model = cifarnet(len(images.classes))
    else:
        model = timm.create_model(args.model, pretrained=args.pretrained, num_classes=len(images.classes))
    if args.freeze:
        model.requires_grad_(False).eval()
        model.get_classifier().requires_grad_(True)
    model.to(device, memory_format=layout)
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, 5e-4, fused=args.tuned or None)
    if PROCESSES > 1:
        model = nn.parallel.DistributedDataParallel(model)
    if args.tuned:
        model.compile(mode="reduce-overhead" if cuda else None)

    def loss_of(batch):
        inputs, targets = (part.to(device, non_blocking=True) for part in batch)
        with torch.autocast(device.type, torch.bfloat16, enabled=args.tuned and cuda):
            return F.cross_entropy(
                model(inputs.contiguous(memory_format=layout)), targets, label_smoothing=0.1
            )

    # What the workers have queued meanwhile would flatter the first steps.
    warm_up = WARM_UP_STEPS + 2 * args.workers * cuda
    train(loss_of, loader, optimizer, args.steps, args.batch_size, warm_up)


if __name__ == "__main__":
    main()
