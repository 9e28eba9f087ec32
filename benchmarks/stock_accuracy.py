"""Three ways to train a classifier with timm or Lightning, each until it reaches a validation accuracy.

They run as one process, or under torchrun. See `time_to_accuracy`.
"""

import argparse

import timm
import torch
import torch.distributed as dist
import torch.nn.functional as F
from baseline_loop import RANK, WORLD_SIZE, init_device
from event_log import log_event
from timm.data import create_dataset, create_loader, resolve_model_data_config
from timm.optim import create_optimizer_v2
from timm.scheduler import create_scheduler_v2
from torch.utils.data import DataLoader, TensorDataset

SIDE = 224
EPOCHS_ON_FEATURES = 20


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("way", choices=WAYS)
    parser.add_argument("data")
    parser.add_argument("--val", required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--weights", help="a file, in place of timm's download")
    parser.add_argument("--freeze", action="store_true", help="train only the head, without augmentation")
    parser.add_argument("--bf16", action="store_true")
    for name in ("--batch-size", "--workers", "--epochs"):
        parser.add_argument(name, type=int, required=True)
    for name in ("--lr", "--target"):
        parser.add_argument(name, type=float, required=True)
    return parser.parse_args()


def model_and_loaders(args):
    datasets = [create_dataset("", folder, search_split=False) for folder in (args.data, args.val)]
    model = timm.create_model(
        args.model,
        pretrained=True,
        pretrained_cfg_overlay={"file": args.weights} if args.weights else None,
        num_classes=len(datasets[0].reader.class_to_idx),
        **({"img_size": SIDE} if args.model.startswith("vit") else {}),
    )
    model.requires_grad_(not args.freeze).get_classifier().requires_grad_(True)
    torch.nn.init.zeros_(model.get_classifier().weight)
    options = resolve_model_data_config(model) | {
        "input_size": (3, SIDE, SIDE),
        "batch_size": args.batch_size // WORLD_SIZE,
        "num_workers": args.workers,
        "persistent_workers": args.workers > 0,
        "distributed": WORLD_SIZE > 1,
        "use_prefetcher": False,
    }
    augmentation = {"no_aug": True} if args.freeze else {"scale": (0.35, 1), "color_jitter": None}
    train = create_loader(datasets[0], is_training=True, **augmentation, **options)
    return model.to(memory_format=torch.channels_last), train, create_loader(datasets[1], **options)


def optimizer_and_scheduler(model, args, epochs, steps_per_epoch):
    optimizer = create_optimizer_v2(model, "adamw", args.lr, weight_decay=0.05)
    scheduler, _ = create_scheduler_v2(
        optimizer, num_epochs=epochs, warmup_epochs=0, step_on_epochs=False, updates_per_epoch=steps_per_epoch
    )
    return optimizer, scheduler


def forward(model, inputs, device, args):
    with torch.autocast(device.type, torch.bfloat16, enabled=args.bf16):
        return model(inputs.to(device, non_blocking=True)).float()


def cross_entropy(logits, targets):
    return F.cross_entropy(logits, targets.to(logits.device), label_smoothing=0.1)


def hits(logits, targets):
    return logits.argmax(1) == targets.to(logits.device)


def reaches_target(batches_of_hits, args):
    """Logs the accuracy over all ranks."""
    own = torch.cat(batches_of_hits)
    totals = torch.tensor([own.sum(), len(own)], device=own.device)
    if WORLD_SIZE > 1:
        dist.all_reduce(totals)
    top1 = totals[0].item() / totals[1].item()
    if RANK == 0:
        log_event("scored", metrics={"top1": top1})
    return top1 >= args.target


def fit(module, train, val, epochs, device, args):
    model = torch.nn.parallel.DistributedDataParallel(module) if WORLD_SIZE > 1 else module
    optimizer, scheduler = optimizer_and_scheduler(module, args, epochs, len(train))
    for epoch in range(epochs):
        if hasattr(train.sampler, "set_epoch"):
            train.sampler.set_epoch(epoch)
        module.train()
        for step, (inputs, targets) in enumerate(train, epoch * len(train) + 1):
            optimizer.zero_grad()
            cross_entropy(forward(model, inputs, device, args), targets).backward()
            optimizer.step()
            scheduler.step_update(step)
        module.eval()
        with torch.inference_mode():
            results = [hits(forward(module, inputs, device, args), targets) for inputs, targets in val]
        if reaches_target(results, args):
            return


def with_timm(args):
    device = init_device()
    model, train, val = model_and_loaders(args)
    fit(model.to(device), train, val, args.epochs, device, args)


def on_features(args):
    """Each image passes through the backbone once. The head then takes so little time that it trains on."""
    device = init_device()
    model, train, val = model_and_loaders(args)
    head = model.to(device).eval().get_classifier()
    model.reset_classifier(0)

    @torch.no_grad()
    def features(loader, **options):
        batches = [(forward(model, inputs, device, args), targets) for inputs, targets in loader]
        dataset = TensorDataset(*map(torch.cat, zip(*batches, strict=True)))
        return DataLoader(dataset, loader.batch_size, **options)

    args.target = 1.0
    fit(head, features(train, shuffle=True), features(val), EPOCHS_ON_FEATURES, device, args)


def with_lightning(args):
    import lightning  # late, so that the other ways do not pay for it

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.hits = model, []

        def training_step(self, batch):
            return cross_entropy(self.model(batch[0]), batch[1])

        def validation_step(self, batch):
            self.hits.append(hits(self.model(batch[0]), batch[1]))

        def on_validation_epoch_end(self):
            self.trainer.should_stop = reaches_target(self.hits, args)
            self.hits = []

        def configure_optimizers(self):
            optimizer, scheduler = optimizer_and_scheduler(self.model, args, args.epochs, len(train))
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

        def lr_scheduler_step(self, scheduler, _):
            scheduler.step_update(self.global_step)

    init_device()  # timm's samplers need the process group
    model, train, val = model_and_loaders(args)
    lightning.Trainer(
        devices=WORLD_SIZE,
        precision="bf16-mixed" if args.bf16 else "32-true",
        max_epochs=args.epochs,
        use_distributed_sampler=False,
        barebones=True,
    ).fit(Classifier(), train, val)


WAYS = {"timm": with_timm, "features": on_features, "lightning": with_lightning}

if __name__ == "__main__":
    arguments = parse_args()
    torch.manual_seed(0)
    WAYS[arguments.way](arguments)
