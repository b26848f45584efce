"""DQN's settings."""

from typing import ClassVar, Literal

from ..base.config import Channels, Count, Fraction, Layers, NonNegative, Number
from .replay_config import ReplayConfig


class DQNConfig(ReplayConfig):
    continuous: ClassVar[bool] = False

    defaults_by_env: ClassVar = {
        "small": {
            "scale_values": True,
            "gap": 0.5,
            "n_step": 1,
            "updates_per_round": 16,
            "average_weights": 0.005,
        }
    }

    algo: str = "dqn"
    channels: Channels = (32, 64, 64)
    """Of the three convolutions that encode an image."""
    head_hidden: Layers = ()
    """Further hidden layers in each head."""
    double: bool = True
    """Let the online network choose the action that the target network values."""
    dueling: bool = True
    """Q = V + A − mean(A)."""
    gap: Fraction = 0.8
    """Advantage learning: widen the gaps between actions' values by 1 / (1 − gap); 0 is none."""
    value_range: tuple[Number, Number] | None = None
    """Clamp targets to the values that are possible, as `[lowest, highest]`."""
    loss: Literal["huber", "mse"] = "mse"
    """The loss on the TD error. Huber is slow to learn from rare endings."""
    weight_decay: NonNegative = 0.0
    """AdamW's, on every parameter."""
    max_grad_norm: NonNegative = 10.0
    """Gradient clipping; 0 is none."""
    target_every: Count = 50
    """Updates between moves of the target network."""
    tau: Fraction = 1.0
    """How far each move takes it towards the online network; 1 is a copy."""
    epsilon_start: Fraction = 1.0
    """The first chance of a random action."""
    epsilon_end: Fraction = 0.05
    """The chance that it decays to."""
    epsilon_decay_steps: Count = 5_000
    """The time constant of that exponential decay."""
    temperature: NonNegative = 0.0
    """Otherwise, explore by a softmax of the action values over this; 0 takes the best. It varies
    where all actions look alike, as in a position that seems lost, and costs little elsewhere."""
