"""`samestep scale`: the same job on 1, 2, 4... devices."""

import json
import math
import os
from pathlib import Path

from samestep import atomic
from samestep.outputs.charts import legend, line_chart
from samestep.outputs.console import table
from samestep.outputs.page import grid, tag, write_page
from samestep.outputs.records import read_json
from samestep.processes import StopRequest
from samestep.run import datasets, hardware
from samestep.run.brief import BRIEF, empty_folder
from samestep.run.directory import fresh_run_dir
from samestep.run.launch import start
from samestep.run.place import Place, asked_devices
from samestep.settings import Settings


def scale(config: Settings, stop: StopRequest) -> int:
    """The global batch and its micro-batches stay the same, and every rank has the cores that it has on the most."""
    folder = empty_folder("scale", config, fresh_run_dir("scale"))
    most = asked_devices(config) or hardware.gpus(config) or hardware.cores_per_rank(Place())
    micro_batches = most * datasets.accumulation(config, most)
    os.environ["OMP_NUM_THREADS"] = str(hardware.threads(Place(local_size=most, size=most)))
    epochs, verdict = {}, []
    for count in sorted({most, *(2**power for power in range(most.bit_length()))}):
        each, chosen = math.ceil(micro_batches / count), config.trainer.devices
        print(f"{config.trainer.max_steps} steps on {count} x {each} (ranks x accumulation)", flush=True)
        layout = {"trainer.devices": chosen[:count] if isinstance(chosen, list) else count}
        layout |= {
            "trainer.accumulate_grad_batches": each,
            "run_dir": str(folder / str(count)),
            "monitor.enabled": True,
        }
        if code := start("train", config.replace(BRIEF | layout), stop, fresh=True, quiet=True):
            return code
        monitor = read_json(folder / str(count) / "monitor.json")
        epochs[count] = sum(monitor["ranks"][0]["seconds"].values()) * monitor["steps_per_epoch"]
        verdict = [f"on {count}, {sentence}" for sentence in monitor["verdict"]]
    _show(folder, epochs, verdict)
    return 0


def _show(folder: Path, epochs: dict[int, float], verdict: list[str]) -> None:
    speed_ups = {count: epochs[1] / seconds for count, seconds in epochs.items()}
    header = ["devices", "epoch, s", "speed-up", "efficiency"]
    rows = [[count, f"{epochs[count]:,.1f}", f"{gain:.2f}", f"{gain / count:.0%}"] for count, gain in speed_ups.items()]
    curves: dict[str, tuple[dict, dict]] = {
        "epoch, s": (epochs, {count: epochs[1] / count for count in epochs}),
        "speed-up": (speed_ups, {count: count for count in epochs}),
        "efficiency": ({count: gain / count for count, gain in speed_ups.items()}, dict.fromkeys(epochs, 1)),
    }
    charts = (line_chart(name, [[*line.items()] for line in lines], "devices") for name, lines in curves.items())
    parts = [grid(header, rows), legend(["measured", "linear ideal"]), tag("div", *charts, class_="row")]
    write_page(folder / "scale.html", "Scaling", [*parts, *(tag("p", sentence) for sentence in verdict)])
    atomic.write_text(folder / "scale.json", json.dumps({"format": 1, "epoch_seconds": epochs}) + "\n")
    print("", table([header, *rows]), "", *verdict, f"plotted in {folder / 'scale.html'}", sep="\n")
