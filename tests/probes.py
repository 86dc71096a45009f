"""Callbacks that tests put into a run, to watch it or to break it."""

import json
import multiprocessing
import os
import resource
import signal
import socket
import sys
import threading
import time
from pathlib import Path

import numpy as np
import torch
from lightning import Callback

from samestep.checkpoint.saving import wait_for_writes
from samestep.parallel.exchange import sums_started
from samestep.parallel.fsdp import is_sharded, local


def probe(name, **options):
    """The override that adds one of the callbacks below."""
    fields = "".join(f",{key}:{value}" for key, value in options.items())
    return f"+callbacks.{name}={{_target_:probes.{name}{fields}}}"


def recorded(run):
    """What `Record` saw on all ranks, in step order."""
    lines = [json.loads(line) for path in run.path.glob("record*") for line in path.read_text().splitlines()]
    return sorted(lines, key=lambda line: (line["step"], line["number"]))


def _append(trainer, name, value):
    with Path(trainer.default_root_dir, f"{name}{trainer.global_rank}").open("a") as file:
        file.write(json.dumps(value) + "\n")


class First(Callback):
    """Keeps the first weights."""

    def on_train_start(self, trainer, task):
        state = {name: each.full_tensor() if is_sharded(each) else each for name, each in task.state_dict().items()}
        if trainer.is_global_zero:
            torch.save(state, Path(trainer.default_root_dir, "first.pt"))


class Record(First):
    """Keeps every real micro-batch too."""

    def on_train_batch_start(self, trainer, task, step, *_):
        for micro in step.micro_batches:
            inputs = micro.batch[0]
            sums = inputs.flatten(1).sum(1).tolist() if torch.is_tensor(inputs) else None
            place = {"step": trainer.global_step, "epoch": trainer.current_epoch, "number": micro.number}
            if micro.real:
                _append(trainer, "record", place | {"samples": micro.samples.tolist(), "sums": sums})


class Configs(Callback):
    """The task's config before and after training."""

    def on_fit_start(self, trainer, task):
        self.first = task.config.plain()

    def on_fit_end(self, trainer, task):
        torch.save([self.first, task.config.plain()], Path(trainer.default_root_dir, "configs.pt"))


class TestedAt(Callback):
    def on_test_start(self, trainer, task):
        with Path(trainer.default_root_dir, "tested_at").open("a") as file:
            print(trainer.global_step, file=file)


class Draws(Callback):
    """Keeps the first random number that each training pass would draw."""

    def on_train_start(self, trainer, task):
        def draw(model, _):
            if model.training:
                _append(trainer, "draws", torch.rand((), dtype=torch.float64).item())

        task.model.register_forward_pre_hook(draw)


class Collectives(Callback):
    """Keeps the names of the collectives from the start of step 2 to the start of step 3."""

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 1:
            self.profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True)
            self.profile.start()
        elif trainer.global_step == 2:
            self.profile.stop()
            events = [event for event in self.profile.events() if event.name.startswith("gloo:")]
            _append(trainer, "collectives", [(event.name, int(np.prod(event.input_shapes[0]))) for event in events])


class Memory(Callback):
    """Keeps how many numbers this rank holds in its second step."""

    def on_train_batch_start(self, trainer, *_):
        self.saved = 0
        self.hooks = torch.autograd.graph.saved_tensors_hooks(self.keep, lambda tensor: tensor)
        self.hooks.__enter__()

    def keep(self, tensor):
        self.saved += tensor.numel()
        return tensor.detach()

    def on_before_optimizer_step(self, trainer, task, optimizer):
        self.hooks.__exit__()
        if trainer.global_step == 1:
            states = [value for state in optimizer.state.values() for value in state.values() if value.ndim]
            held = {
                "parameters": task.parameters(),
                "gradients": [w.grad for w in task.parameters()],
                "optimizer": states,
            }
            sizes = {kind: sum(local(tensor).numel() for tensor in tensors) for kind, tensors in held.items()}
            _append(trainer, "memory", sizes | {"activations": self.saved})


class Dawdle(Callback):
    def __init__(self, seconds):
        self.seconds = seconds

    def on_train_batch_end(self, *_):
        time.sleep(self.seconds)


class Fault(Callback):
    """Does `action` on `rank` (-1: on all) once `step` steps are done. With `once`, not again after a restart."""

    def __init__(self, action, step, rank=0, at="start", once=False, seconds=3600):
        self.action, self.step, self.rank, self.at, self.once, self.seconds = action, step, rank, at, once, seconds
        self.fired = False

    def setup(self, trainer, *_, **__):
        self.own_rank = trainer.global_rank

    def fire(self, at, trainer):
        mark = Path(trainer.default_root_dir, f"fired{self.own_rank}")
        if (at, trainer.global_step) != (self.at, self.step) or self.rank not in (-1, self.own_rank):
            return
        if self.fired or (self.once and mark.exists()):
            return
        self.fired = True
        mark.touch()
        wait_for_writes(60)  # So the fault finds every earlier save on the disk.
        if self.action == "raise":
            raise ValueError("planted")
        if self.action == "sleep":
            time.sleep(self.seconds)
        elif self.action == "worker":
            multiprocessing.active_children()[0].kill()
            time.sleep(1)
        elif self.action == "drift":
            next(trainer.lightning_module.parameters()).data[0] += 1e-6
        elif self.action == "full":
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))
        elif self.action == "kill_in_save":
            os.fsync = lambda _: any(mark.parent.glob("checkpoints/.*.partial")) and signal.raise_signal(signal.SIGKILL)
        else:
            signal.raise_signal(signal.Signals[self.action])

    def on_train_batch_start(self, trainer, *_):
        self.fire("start", trainer)

    def on_before_backward(self, trainer, *_):
        self.fire("backward", trainer)

    def on_validation_start(self, trainer, *_):
        self.fire("validation", trainer)

    def on_save_checkpoint(self, trainer, *_):
        self.fire("save", trainer)


class Slow(Callback):
    """Rank 0 takes `seconds` over start-up, validation and a save, but keeps moving."""

    def __init__(self, seconds):
        self.seconds = seconds

    def write_slowly(self, trainer):
        with Path(trainer.default_root_dir, "ballast").open("wb", buffering=0) as file:
            for _ in range(10 * self.seconds * trainer.is_global_zero):
                file.write(bytes(100_000))
                time.sleep(0.1)

    def on_fit_start(self, trainer, *_):
        self.write_slowly(trainer)

    def on_save_checkpoint(self, trainer, *_):
        self.write_slowly(trainer)

    def on_validation_batch_start(self, trainer, *_):
        time.sleep(self.seconds / trainer.num_val_batches[0] * trainer.is_global_zero)


class Listing(Callback):
    """Waits in one call while a slow server sends for `seconds`, as a long listing of an object store does."""

    def __init__(self, seconds):
        self.pages = 10 * seconds

    def on_fit_start(self, *_):
        with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
            threading.Thread(target=self.serve, args=server.accept()[:1]).start()
            client.recv(self.pages * 5000, socket.MSG_WAITALL)

    def serve(self, connection):
        for _ in range(self.pages):
            connection.sendall(bytes(5000))
            time.sleep(0.1)


class Drag(Callback):
    """Takes `seconds` in every backward pass, or for every training sample that is loaded."""

    def __init__(self, seconds, at="backward", slow_rank=-1):
        self.seconds, self.at, self.slow_rank = seconds, at, slow_rank

    def on_fit_start(self, trainer, task):
        samples = trainer.datamodule.splits["train"]
        if self.at == "load":
            samples.load = lambda *sample, load=samples.load, **how: time.sleep(self.seconds) or load(*sample, **how)

    def on_before_backward(self, trainer, *_):
        time.sleep(self.seconds * (self.at == "backward") * (1 + (trainer.global_rank == self.slow_rank)))


class Graphs(Callback):
    def on_train_batch_end(self, trainer, *_):
        _append(trainer, "graphs", torch._dynamo.utils.counters["stats"]["unique_graphs"])


class Planned(Fault):
    """A `Fault` that the variable FAULT describes, so that one command line serves for every start of a run."""

    def __init__(self):
        super().__init__(**json.loads(os.environ.get("FAULT") or '{"action": "raise", "step": -1}'))


class Switch(Callback):
    """Gives each step of an unbroken run the rate and the clipping that the variable SWITCH lists for it."""

    def on_train_batch_start(self, trainer, task, *_):
        rate, limit = json.loads(os.environ["SWITCH"])[trainer.global_step]
        task.config.optimizer["lr"], task.config.trainer["gradient_clip_val"] = rate, limit


class Saves(Callback):
    def on_save_checkpoint(self, trainer, *_):
        _append(trainer, "saves", trainer.global_step)


class Broken(Callback):
    """Fails in `hook`, which comes before the first step is done."""

    def __init__(self, hook):
        setattr(self, hook, lambda *_, **__: 1 / 0)


class PeakMemory(Callback):
    def teardown(self, trainer, *_, **__):
        Path(trainer.default_root_dir, "peak").write_text(str(peak_memory()))


def peak_memory():
    """The most bytes that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class FullDisk(Callback):
    """From the first step on, the files in the folder `under` lie on a device that is always full."""

    def __init__(self, under):
        self.under = under

    def on_train_start(self, trainer, *_):
        for file in list(Path(trainer.default_root_dir, self.under).iterdir()):
            file.unlink()
            file.symlink_to("/dev/full")


class Exchange(Callback):
    """Keeps the sums that each backward pass starts. Rank 1 begins its last only when rank 0 has ended its own."""

    def on_train_start(self, trainer, task):
        self.rank = trainer.global_rank  # Asking within a step would cost the claim.
        # The backward pass reaches the first parameter last.
        next(task.parameters()).register_hook(lambda _: self.counts.append(sums_started() - self.before))

    def on_train_batch_start(self, trainer, task, step, *_):
        self.counts, self.passes = [], len(step.micro_batches)
        self.ended = Path(trainer.default_root_dir, f"ended{trainer.global_step}")

    def on_before_backward(self, *_):
        self.before, deadline = sums_started(), time.monotonic() + 60
        while self.rank == 1 and len(self.counts) == self.passes - 1 and not self.ended.exists():
            assert time.monotonic() < deadline, "rank 0's backward pass waits for rank 1"
            time.sleep(0.01)

    def on_after_backward(self, *_):
        if self.rank == 0 and len(self.counts) == self.passes:
            self.ended.touch()

    def on_before_optimizer_step(self, trainer, task, _):
        buffers = sorted(weight.grad.data_ptr() for weight in task.parameters())
        _append(trainer, "exchange", {"sent_in_backward": self.counts, "buffers": buffers})


class Batches(Callback):
    def on_train_start(self, *_):
        self.batches = []

    def on_train_batch_start(self, trainer, task, step, *_):
        self.batches += [micro.batch for micro in step.micro_batches]
        torch.save(self.batches, Path(trainer.default_root_dir, "batches.pt"))


class Divisors(Callback):
    def on_train_batch_start(self, trainer, task, step, *_):
        _append(trainer, "divisors", step.divisor)


class Shapes(Callback):
    """Keeps whether each micro-batch of a text task is for training, and its rows and their padded length."""

    def on_train_batch_start(self, trainer, task, step, *_):
        for micro in step.micro_batches:
            _append(trainer, "shapes", [trainer.training, *micro.batch[0]["input_ids"].shape])

    on_validation_batch_start = on_train_batch_start


class Sent(Callback):
    """Keeps the sizes of the float tensors in all collectives, until the first step is done.

    With `drift`, rank 1 starts with other values in the first weight.
    """

    def __init__(self, drift=False):
        self.drift = drift

    def setup(self, trainer, task, stage):
        if self.drift and trainer.global_rank:
            next(task.parameters()).data += 1
        self.profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True)
        self.profile.start()

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 1:
            self.profile.stop()
            events = [event for event in self.profile.events() if event.name.startswith("gloo:")]
            floats = [event for event in events if event.input_dtypes[:1] == ["float"]]
            _append(trainer, "sent", [int(np.prod(event.input_shapes[0])) for event in floats])


class InBuckets(Callback):
    """Keeps whether the second step's first backward pass leaves the gradients where the first step had them."""

    def on_before_optimizer_step(self, trainer, task, _):
        self.first = [weight.grad for weight in task.parameters()] if trainer.global_step == 0 else None

    def on_after_backward(self, trainer, task):
        if trainer.global_step == 1 and self.first:
            same = (w.grad.data_ptr() == old.data_ptr() for w, old in zip(task.parameters(), self.first, strict=True))
            _append(trainer, "in_buckets", all(same))
            self.first = None
