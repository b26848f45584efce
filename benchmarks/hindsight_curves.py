"""Draw docs/images/bitflip.png: DQN's success on BitFlip, with and without hindsight replay."""

from pathlib import Path

import torch
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, PercentFormatter

from demoflow.flows.plan.graph import load_graph
from demoflow.rl_core.algorithms import learner_of
from demoflow.rl_core.base.monitor import Monitor
from demoflow.rl_core.training.online import train_expert


class Curve(Monitor):
    def __init__(self):
        self.points = {}

    def log(self, step, metrics):
        if "validation_return" in metrics:
            self.points[step] = metrics["validation_return"]


def main():
    torch.set_num_threads(1)
    figure = Figure((8, 2.8), dpi=110, layout="constrained")
    for axes, bits in zip(figure.subplots(1, 2, sharey=True), (8, 20), strict=True):
        for her, label in (("false", "plain DQN"), ("true", "with hindsight")):
            changes = [f"env.kwargs.n_bits={bits}", f"expert.her={her}"]
            experiment, curve = load_graph("bitflip-plain", changes).experiment, Curve()
            metrics = train_expert(
                learner_of(experiment.expert), experiment.expert, experiment.env, 0, monitor=curve
            ).metrics
            print(f"{bits} bits, {label}: {metrics['validation_return']:.3f}")
            axes.plot(list(curve.points), list(curve.points.values()), label=label)
        axes.set(title=f"{bits} bits", xlabel="env steps")
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("success")
    figure.axes[0].legend(frameon=False)
    figure.savefig(Path(__file__).resolve().parent.parent / "docs" / "images" / "bitflip.png")


if __name__ == "__main__":
    main()
