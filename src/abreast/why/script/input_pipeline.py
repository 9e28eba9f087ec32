"""Checks on a script's input pipeline: its DataLoader, its sampler, and the copy to the GPU."""

from collections.abc import Iterator

from abreast.runs.ledger import training_seconds
from abreast.runs.process_profile import LoaderProfile
from abreast.why.finding import MIN_GAIN, MIN_SHARE, Finding, RemedySettings, ScoredFinding
from abreast.why.script.edits import Change, Edit
from abreast.why.script.loader_speed import loader_speed
from abreast.why.script.measurements import ScriptMeasurements, mostly_at


def slow_loader(script: ScriptMeasurements) -> Iterator[ScoredFinding]:
    process, waited = script.slowest_in("input")
    loader, site = process.loader, process.hot_lines.get("input")
    lost = waited - (_restart_seconds(script, loader) if loader else 0.0)
    if not script.is_significant(lost):
        return
    if not loader:
        text = f"Training waits for batches {script.percent(lost)} of the time{mostly_at(site)}."
        yield ScoredFinding(lost, Finding("input", text, "Prefetch them in worker processes.", site=site))
        return
    is_only_this_rank = len(script.processes) > 1 and waited > 2 * min(
        times.input for times in script.rank_times
    )
    who = f"Rank {process.rank}" if is_only_this_rank else "Training"
    text = (
        f"{who} waits for the DataLoader at {loader.site} for {script.percent(lost)} of the time. "
        f"With num_workers={loader.workers}, "
    )
    if loader.workers:
        text += "it does not keep up."
    else:
        where = "" if script.editor.library_at(site) else mostly_at(site)
        text += f"the model is idle while each batch is loaded{where}."
    edit, gain, settings = _more_workers(script, loader, lost)
    yield ScoredFinding(lost, Finding("input", text, edit.text, gain, settings, site=edit.site))


def _more_workers(
    script: ScriptMeasurements, loader: LoaderProfile, lost: float
) -> tuple[Edit, float | None, RemedySettings]:
    """Returns the remedy for a slow DataLoader, its predicted gain and its settings."""
    seconds = training_seconds(script.mean.ledger) - _restart_seconds(script, loader)
    speed = loader_speed(script, loader, seconds, lost)
    workers, threads = speed.best_workers_and_threads()
    saved = seconds * speed.saving(workers, threads)
    gain = script.gain(saved, same_loader=False)
    edit, settings = workers_remedy(script, loader, workers)
    if threads != speed.threads:
        fewer = script.editor.edit({"threads": threads}, script.first.host.threads_site)
        edit = edit._replace(
            text=f"{edit.text} Leave them some cores: {fewer.text[0].lower()}{fewer.text[1:]}"
        )
        settings = settings and settings | {"threads": threads}
    cheaper = script.editor.edit({"cache_images": True}, loader.site)
    if loader.workers >= script.cores_per_process and script.worker_cpu is None:
        text = (
            f"{edit.text} That helps if the workers wait for I/O. If they are CPU-bound, no core is free, so "
            f"make each sample cheaper to load. {cheaper.text}"
        )
        return edit._replace(text=text), None, settings
    if gain < MIN_GAIN and saved < lost / 2:
        if speed.is_cpu_bound:
            text = "More workers would find no free core, so make each sample cheaper to load."
        else:
            text = "An epoch is too short to keep more workers busy, so make each sample cheaper to load."
        return cheaper._replace(text=f"{text} {cheaper.text}"), None, {}
    return edit, gain, settings


def workers_remedy(
    script: ScriptMeasurements, loader: LoaderProfile, workers: int
) -> tuple[Edit, RemedySettings]:
    """Returns the edit for this many workers, and its settings if `--try` can apply them."""
    changes: dict[Change, object] = {"num_workers": workers}
    if not loader.is_persistent:
        changes["persistent_workers"] = True
    edit = script.editor.edit(changes, loader.site)
    if loader.sampling == "iterable":
        text = f"{edit.text} The IterableDataset must then give each worker its own shard."
        return edit._replace(text=text), {}
    return edit, {"num_workers": workers, "persistent_workers": True}


def restarted_workers(script: ScriptMeasurements) -> Iterator[ScoredFinding]:
    process, _ = script.slowest_in("input")
    loader = process.loader
    if not loader or not script.is_significant(lost := _restart_seconds(script, loader)):
        return
    text = (
        f"The DataLoader at {loader.site} restarts its workers in every epoch. That takes "
        f"{loader.restart_seconds / loader.restarts:,.2f} s per epoch, "
        f"{script.percent(loader.restart_seconds)} of the time."
    )
    remedy, site = script.editor.edit({"persistent_workers": True}, loader.site)
    if not remedy:
        return
    if loader.is_recreated:
        remedy += " Create the DataLoader once, before the first epoch."
    settings: RemedySettings = {} if loader.is_recreated else {"persistent_workers": True}
    gain = script.gain(lost, same_loader=False)
    yield ScoredFinding(lost, Finding("input", text, remedy, gain, settings, site=site))


def _restart_seconds(script: ScriptMeasurements, loader: LoaderProfile) -> float:
    """Estimates the time spent starting workers.

    It leaves out the loading of each epoch's first batch, which persistent workers would need too.
    """
    if not (loader.workers and loader.restarts) or (loader.is_persistent and not loader.is_recreated):
        return 0.0
    steady = training_seconds(script.mean.ledger) - loader.restart_seconds
    is_input_bound = loader.seconds - loader.restart_seconds > MIN_SHARE * steady
    first_batch = steady / script.steps * (loader.workers if is_input_bound else 1)
    return max(0.0, loader.restart_seconds - loader.restarts * first_batch)


def slow_copy(script: ScriptMeasurements) -> Iterator[ScoredFinding]:
    process, lost = script.slowest_in("copy")
    if not script.is_significant(lost):
        return
    loader, site = process.loader, process.hot_lines.get("copy")
    text = (
        f"{script.percent(lost)} of the time is spent between getting a batch and calling the "
        f"model{mostly_at(site)}."
    )
    if loader and not loader.is_pinned and script.editor.can_make("pin_memory"):
        edit = script.editor.edit({"pin_memory": True, "non_blocking": True}, loader.site)
        finding = Finding("copy", text, edit.text, settings={"pin_memory": True}, site=edit.site)
    elif script.editor.library_at(site):
        finding = Finding("copy", text, "Have the Dataset return uint8, and convert it in the model.")
    else:
        remedy = "Copy the images as uint8 with non_blocking=True, and convert them on the GPU."
        finding = Finding("copy", text, remedy, site=site)
    yield ScoredFinding(lost, finding)


def missing_distributed_sampler(script: ScriptMeasurements) -> Iterator[ScoredFinding]:
    """Finds ranks that all load the same data. A script that shards the data by itself is left alone."""
    loaders = [process.loader for process in script.processes]
    loader, world_size = loaders[0], script.first.world_size
    if not loader or len(loaders) < 2 or loader.sampling != "plain":
        return
    if all(other and other.fingerprint == loader.fingerprint for other in loaders):
        text = (
            f"The DataLoader at {loader.site} has no DistributedSampler, so each of the {world_size} "
            "processes goes through the whole dataset, and an epoch takes as long as with one."
        )
        edit = script.editor.edit({"distributed_sampler": True}, loader.site)
        finding = Finding("input", text, edit.text, gain=world_size, changes_recipe=True, site=edit.site)
        yield ScoredFinding(0, finding)


def missing_set_epoch(script: ScriptMeasurements) -> Iterator[ScoredFinding]:
    loader = script.first.loader
    if not loader or loader.sampling != "distributed-shuffle" or len(set(loader.epochs)) != 1:
        return
    if len(loader.epochs) > 1:
        text = (
            f"The DistributedSampler of the DataLoader at {loader.site} gives the same batches every epoch."
        )
    elif not (loader.calls_set_epoch or script.first.script_ended):
        text = (
            f"set_epoch was not called before the first epoch of the DataLoader at {loader.site}. Unless it "
            "is called later, the DistributedSampler gives the same batches every epoch."
        )
    else:
        return
    if script.editor.library_at(loader.loop):
        remedy = "In a callback at the start of each epoch, call loader.sampler.set_epoch(epoch)."
    else:
        remedy = f"Before the loop at {loader.loop}, call loader.sampler.set_epoch(epoch)."
    yield ScoredFinding(0, Finding("input", text, remedy, changes_recipe=True, site=loader.loop))
