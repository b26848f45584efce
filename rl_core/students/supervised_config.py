"""The settings that several students share. Imports no torch."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from ..base.config import (
    Activation,
    Channels,
    Fraction,
    Layers,
    NonNegative,
    Size,
    Texts,
    Whole,
    mlp_products,
)
from ..base.student_config import StudentConfig

if TYPE_CHECKING:
    from ..base.schema import Schema

FEATURES = {"angles", "feature_function", "jitter"}  # the settings that need a FeatureEncoder
Side = Annotated[Size, Field(ge=8)]


class SupervisedConfig(StudentConfig):
    """What the students that minimise one loss share."""

    composite: ClassVar[bool] = True

    optimizer: Literal["adam", "sgd"] = "adam"
    """AdamW, or SGD with momentum 0.9."""
    weight_decay: NonNegative = 0.0
    """Decoupled from the gradient, and on linear and convolution weights only."""
    max_grad_norm: NonNegative = 0.0
    """Gradient clipping; 0 is none."""
    schedule: Literal["cosine", "constant"] = "cosine"
    """The learning rate after the warm-up."""
    warmup_updates: Whole = 0
    """Updates over which the learning rate rises to `lr`."""
    average_weights: Annotated[Fraction, Field(lt=1)] = 0.0
    """Validate and keep a moving average of the weights, which each update moves this far, such as
    0.002; 0 is none."""
    normalize: bool = True
    """Standardise observations by the training episodes. Off: images are divided by 255."""
    channels: Channels = (32, 64, 64)
    """Of the three convolutions that encode an image."""
    image_size: tuple[Side, Side] | None = None
    """Shrink images to at most this height and width. The policy still takes raw ones. Default: an
    image of over 256×256 pixels gets 128 on its longer side, as 480×640 gets `[96, 128]`; but not
    with `encoder`."""
    shift: Annotated[Whole, Field(le=256)] = 0
    """While training, move each image at random by up to this many pixels."""
    pooling: Literal["flatten", "spatial-softmax"] = "flatten"
    """An image's features: all the last convolution's outputs, or where each channel peaks."""
    backbone: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] | None = None
    """A pretrained timm model in place of the convolutions, such as `resnet18.a1_in1k`. Its output
    is narrowed to the last of `channels`. Needs the `timm` extra."""
    depth_images: Texts = ()
    """Parts of the observation, [H, W] or [H, W, 1], to see as depth images. Those that the
    datasets' schema calls depth always are."""
    angles: Texts = ()
    """Radians in the observation to see as their sine and cosine, beside those that the datasets'
    schema calls angles: `pan`, `state`, `state[0:2]`, or `[2]` where it has no parts. Actions that
    are relative to them wrap round too."""
    feature_function: str | None = None
    """Further features, as `my_features.py:corners`. It gets a batch of raw observations as
    tensors, without images, and gives [batch, features]."""
    goal_difference: bool | None = None
    """Also see `desired_goal` minus `achieved_goal`, and its absolute value. Default: wherever the
    observation has both, as numbers of one shape; but not with `encoder`."""
    jitter: NonNegative = 0.0
    """While training, add noise of this deviation to the standardised features, such as 0.1, so
    that it does not overfit a few demos."""
    cell_features: Annotated[Whole, Field(le=256)] = 0
    """See each cell of a grid, a MultiDiscrete [H, W, C] such as BabyAI's view, as this many
    features, which depend on the instruction. 0: as one-hot vectors."""
    encoder: str | None = None
    """Your own torch module from observations to features, as `my_encoder.py:MyEncoder`."""

    @property
    def encoding(self) -> dict[str, Any]:
        """The settings that a policy's encoder is built from."""
        settings = self._given("encoder", "depth_images", "cell_features")
        if self.goal_difference:
            settings["goal_difference"] = True
        if not self.encoder:
            settings["channels"] = self.channels
        if images := self._given("image_size", "shift", "pooling", "backbone"):
            settings["pictures"] = images
        featured = self.goal_difference or self._given("cell_features", *FEATURES)
        return settings | self.model_dump(include=FEATURES) if featured else settings

    def for_schema(self, schema: "Schema", reordered: bool = False) -> Self:
        from ..base.packing import depth_key, key_of, position_of  # Gymnasium is slow to import
        from ..base.shrinking import default_image_size
        from ..base.spaces import has_comparable_goals

        if ":" in self.algo:  # a learner of the user's builds its own encoder
            return self
        angles = [position_of(name, schema, reordered) for name in self.angles]
        depth = [depth_key(name, schema) for name in self.depth_images]
        for part in () if self.init else schema.observations:
            if part.kind == "angles" and not self.encoder:
                angles.append(key_of(part.path))
            elif part.kind == "depth":
                depth.append(depth_key(part.name, schema))
        image_size = self.image_size
        if not (image_size or self.init or self.encoder):
            images = [p for p in schema.observations if p.kind == "rgb" or key_of(p.path) in depth]
            image_size = default_image_size(part.shape for part in images)
        goal_difference = self.goal_difference
        if goal_difference is None and not (self.init or self.encoder):
            goal_difference = has_comparable_goals(schema.observation_space) or None
        return self.with_values(
            goal_difference=goal_difference,
            angles=tuple(dict.fromkeys(angles)),
            depth_images=tuple(dict.fromkeys(depth)),
            image_size=image_size,
        )

    def averaging_rate(self) -> float:
        return self.average_weights

    def code_references(self) -> tuple[str, ...]:
        backbone = self.backbone and "timm:"
        return tuple(filter(None, [self.encoder, self.feature_function, backbone]))

    def _given(self, *names: str) -> dict[str, Any]:
        return self.model_dump(include=set(names), exclude_defaults=True)

    @model_validator(mode="before")
    @classmethod
    def _only_some_are_recurrent(cls, given: Any) -> Any:
        if "recurrent" in cls.model_fields or not (
            isinstance(given, dict) and "recurrent" in given
        ):
            return given
        if given["recurrent"] is not False:
            raise ValueError(
                "recurrent is for bc, dagger and flow-matching, which learn from whole episodes. "
                "This one learns from single steps, or as a dt from its `context`. To distill into "
                "a recurrent policy, use bc with labels = 'probabilities'"
            )
        return {name: value for name, value in given.items() if name != "recurrent"}

    @model_validator(mode="after")
    def _encoder_settings_agree(self) -> "SupervisedConfig":
        ours = self._given("shift", "pooling", "backbone", "cell_features", *FEATURES)
        if self.goal_difference:
            ours["goal_difference"] = True
        if self.encoder and ours:
            raise ValueError(f"{min(ours)} is for our encoder, which `encoder` replaces")
        if self.init and not self.normalize:
            raise ValueError("the normalisers come with the init, so remove normalize")
        return self


class ParallelConfig(SupervisedConfig):
    """What the students that can train on several ranks share."""

    world_size: Annotated[Size, Field(le=1024)] = 1
    """Ranks that share each batch, started through `torchrun`."""
    nodes: Size = 1
    """Machines that the ranks are spread over. The others run `demoflow join`."""
    rendezvous: Annotated[str, Field(pattern=r"^\w[\w.-]*:\d{1,5}$")] | None = None
    """With several nodes, the `HOST:PORT` at which the others reach this machine."""

    @model_validator(mode="after")
    def _ranks_fit(self) -> "ParallelConfig":
        if self.world_size % self.nodes:
            raise ValueError(f"nodes ({self.nodes}) must divide world_size ({self.world_size})")
        if self.batch_size < self.world_size:
            raise ValueError(f"batch_size must be at least world_size ({self.world_size})")
        if self.nodes > 1 and self.rendezvous is None:
            raise ValueError("several nodes need a rendezvous, such as 'node0:29500'")
        return self


class RecurrentConfig(SupervisedConfig):
    """What the students that can remember their episode share."""

    recurrent: bool = False
    """Remember the whole episode, through an LSTM. A batch is then whole episodes, which hold
    about `batch_size` steps together."""
    lstm_size: Annotated[Size, Field(le=8192)] = 128
    """The LSTM's units."""

    @property
    def recurrence(self) -> dict[str, Any]:
        """The settings that make a ChunkPolicy recurrent."""
        return self.model_dump(include={"recurrent", "lstm_size"}) if self.recurrent else {}


class MLPConfig(SupervisedConfig):
    """What the students with a plain network share."""

    starts_from: ClassVar[tuple[str, ...]] = ("feed-forward",)

    hidden: Layers = (128, 128)
    """Widths of the hidden layers."""
    activation: Activation = "relu"
    """Between hidden layers."""
    residual: bool = False
    """Make each hidden layer a residual block, which the instruction scales and shifts (FiLM). It
    suits many tasks. The widths must be equal."""
    loss: Literal["l1", "mse"] = "l1"
    """For continuous actions. Discrete ones use cross-entropy."""
    squash: bool = False
    """End continuous actions in tanh, in place of clipping them to their bounds."""

    def products_per_update(self) -> int:
        return self.batch_size * mlp_products(self.hidden) * (1 + self.residual)

    @property
    def network(self) -> dict[str, Any]:
        """The settings that an MLPPolicy is built from."""
        layers = self.model_dump(include={"hidden", "activation", "squash"})
        return layers | self._given("residual") | self.encoding

    @model_validator(mode="after")
    def _blocks_have_one_width(self) -> "MLPConfig":
        if self.residual and len(set(self.hidden)) != 1:
            raise ValueError("residual needs hidden layers of one width, such as [256, 256, 256]")
        return self
