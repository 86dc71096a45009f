"""`samestep scale`: the same job on 1, 2, 4... devices."""

import json
import math
import os
from pathlib import Path

from samestep import atomic
from samestep.distributed import cores
from samestep.distributed.hardware import count_gpus
from samestep.distributed.topology import Topology, asked_devices
from samestep.processes import StopRequest
from samestep.report.charts import legend, line_chart
from samestep.report.console import table
from samestep.report.page import grid, tag, write_page
from samestep.report.records import read_json
from samestep.report.rounding import rounded
from samestep.run.directory import fresh_run_dir
from samestep.run.job import accumulation
from samestep.run.launch.start import TRAIN, start
from samestep.run.launch.trial_runs import TRIAL, empty_folder, trial_config


def main(arguments: list[str], stop: StopRequest) -> int:
    """The global batch and its micro-batches stay the same, and every rank has the cores that it has on the most."""
    config = trial_config("scale", arguments, "trainer.max_steps=22")
    folder = empty_folder("scale", config, fresh_run_dir("scale"))
    most = asked_devices(config.trainer) or count_gpus(config.trainer) or cores.cores_per_rank(Topology())
    micro_batches = most * accumulation(config, most)
    os.environ["OMP_NUM_THREADS"] = str(cores.threads(Topology(local_size=most, size=most)))
    epochs, advice = {}, []
    for count in sorted({most, *(2**power for power in range(most.bit_length()))}):
        each = math.ceil(micro_batches / count)
        print(f"{config.trainer.max_steps} steps on {count} x {each} (ranks x accumulation)", flush=True)
        chosen = config.trainer.devices
        layout = {
            "trainer.devices": chosen[:count] if isinstance(chosen, list) else count,
            "trainer.accumulate_grad_batches": each,
            "run_dir": str(folder / str(count)),
            "monitor.enabled": True,
        }
        code = start(TRAIN, config.replace(TRIAL | layout), stop, fresh=True, quiet=True)
        if code:
            return code
        monitor = read_json(folder / str(count) / "monitor.json")
        epochs[count] = sum(monitor["ranks"][0]["seconds"].values()) * monitor["steps_per_epoch"]
        advice = [f"on {count}, {sentence}" for sentence in monitor["verdict"]]
    _show(folder, epochs, advice)
    return 0


def _show(folder: Path, epochs: dict[int, float], advice: list[str]) -> None:
    speed_ups = {count: epochs[1] / seconds for count, seconds in epochs.items()}
    header = ["devices", "epoch, s", "speed-up", "efficiency"]
    rows = [[count, rounded(epochs[count]), f"{gain:.2f}", f"{gain / count:.0%}"] for count, gain in speed_ups.items()]
    curves: dict[str, tuple[dict, dict]] = {
        "epoch, s": (epochs, {count: epochs[1] / count for count in epochs}),
        "speed-up": (speed_ups, {count: count for count in epochs}),
        "efficiency": ({count: gain / count for count, gain in speed_ups.items()}, dict.fromkeys(epochs, 1)),
    }
    charts = (line_chart(name, [[*line.items()] for line in lines], "devices") for name, lines in curves.items())
    parts = [grid(header, rows), legend(["measured", "linear ideal"]), tag("div", *charts, class_="row")]
    write_page(folder / "scale.html", "Scaling", [*parts, *(tag("p", sentence) for sentence in advice)])
    atomic.write_text(folder / "scale.json", json.dumps({"format": 1, "epoch_seconds": epochs}) + "\n")
    print("", table([header, *rows]), "", *advice, f"plotted in {folder / 'scale.html'}", sep="\n")
