"""The settings that every student has."""

import inspect
import warnings
from collections.abc import Collection, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import (
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationInfo,
    field_validator,
    model_validator,
)

from .config import (
    Config,
    Count,
    Episodes,
    Fraction,
    Number,
    Positive,
    Size,
    StageConfig,
    Texts,
    Whole,
)
from .errors import InputError, suggest

if TYPE_CHECKING:
    from gymnasium import Space

    from .schema import Schema

# The columns that any demos give a student, and those that their rewards give.
ALWAYS_THERE = {"actions", "played_actions", "timesteps", "next_observations", "terminated"}
FROM_REWARDS = {"rewards", "returns_to_go"}


class Window(NamedTuple):
    """The steps of a column that a sample holds, around its own step."""

    before: int = 0
    after: int = 0
    # Where it would leave its episode: `pad` repeats the edge and masks that out, `repeat` counts
    # the repeats as real, and `shift` first moves the window to fit, so any padding comes last.
    edges: Literal["pad", "repeat", "shift"] = "pad"

    @property
    def size(self) -> int:
        return self.before + 1 + self.after


class StudentValidation(Config):
    fraction: Annotated[Fraction, Field(lt=1)] = 0.1
    """The share of steps held out, roughly: whole episodes, or blocks of a long one."""
    every: Count | None = None
    """Updates between validations. Default: a tenth of `updates`."""
    episodes: Episodes | None = None
    """Episodes run at each validation; the best weights are kept. Default: none, or 20 with
    `stop_return`."""
    max_episode_steps: Count | None = None
    """Cut these episodes at this length, in place of the env's."""
    env_kwargs: Mapping[str, Any] = {}
    """Changes to `env.kwargs` for these episodes."""
    stop_return: Number | None = None
    """Stop once these episodes' mean return reaches this."""
    target_return: Number | None = None
    """A DT's target return in these episodes. Default: the one that it has without a
    `target_return`."""


class StudentConfig(StageConfig):
    model_config = ConfigDict(ignored_types=(dict,))  # for `column_windows = {…}`

    # The kinds of action that it takes: see `action_kind`.
    discrete: ClassVar[bool] = True
    continuous: ClassVar[bool] = True
    composite: ClassVar[bool] = False
    # False if it is meant to do better than its demos, so that its imitation loss ranks nothing.
    imitates: ClassVar[bool] = True
    # The fields that the learner reads from a batch: see Batch in learner.py.
    needs: ClassVar[tuple[str, ...]] = ()
    # Consecutive steps in a sample, the same for every column; or None for single steps.
    window: ClassVar[Any] = None
    needs_expert: ClassVar[bool] = False
    needs_datasets: ClassVar[bool] = True
    # The kinds of policy that it can train as its `init`: see architecture.py. Empty: any.
    starts_from: ClassVar[tuple[str, ...]] = ()
    # Settings that matter only when acting. They key the evaluation and not the training.
    acting: ClassVar[tuple[str, ...]] = ("sample", "sampling_temperature")

    algo: str
    """Default: the student's name if that is an algorithm's, and otherwise `bc`."""
    datasets: tuple[str, ...] | Mapping[str, float] = ("demos",)
    """What it trains on. A list of names is pooled, so that every step is equally likely. A table
    gives each its share of every batch: `{ demos = 0.7, new = 0.3 }`."""
    init: str | None = None
    """Start from this student, `expert`, a `models:/…` URI or a policy folder. The architecture
    and the normalisers come with it."""
    trust: bool = False
    """Run the code that an `init` from another workspace bundles."""
    text_encoder: Annotated[str, Field(min_length=1)] | None = None
    """A pretrained sentence model that reads the instructions, so that they can be reworded: a
    folder, or a name such as `sentence-transformers/all-MiniLM-L6-v2`. Needs the `text` extra.
    Default: words learned from the demos."""
    updates: Count = 10_000
    """The budget, in gradient steps."""
    batch_size: Size = 128
    """Samples in an update."""
    lr: Positive = 1e-3
    """The peak learning rate."""
    precision: Literal["auto", "float32", "bfloat16"] = Field(default="auto", validate_default=True)
    """`bfloat16` is mixed precision, which is slow on CPUs that lack it. `auto` uses it on CUDA,
    but not for a learner of your own."""
    labels: Literal["played", "intended", "probabilities"] = "played"
    """Learn the actions that were taken, those that the expert chose before `noise` was added,
    or the probabilities that it gave to discrete actions."""
    temperature: Positive = 1.0
    """Divides the expert's logits, where it learns from them. A DQN's are action values, whose
    gaps are small, so try 0.05."""
    tie_weight: Annotated[Fraction, Field(gt=0)] = 1.0
    """Where it learns from logits: how often a step is drawn at which the expert's actions tie,
    beside one at which it is sure. Try 0.05 if few steps decide an episode."""
    corrections: bool = True
    """Where datasets mark `intervention`: draw those steps for half of each batch, and leave out
    the policy's mistakes. Off: every step is learned alike."""
    mistake_steps: Whole | None = None
    """The steps before each takeover that count as mistakes. Default: 1 second, at least 15."""
    sample: bool = False
    """When acting, sample discrete actions in place of taking the likeliest."""
    sampling_temperature: Positive | None = None
    """Divides its own logits when it samples. Near 0 it only breaks ties, which is enough to leave
    a loop that a deterministic env would repeat for ever."""
    validation: StudentValidation = StudentValidation()
    _init_kind: str | None = None  # once it has inherited its init's architecture

    def __init_subclass__(cls, **keywords: Any) -> None:
        """A user's config may make settings of these names, which pydantic takes for a mistake."""
        super().__init_subclass__(**keywords)
        warnings.filterwarnings("ignore", 'Field name "(window|needs|column_windows)" .* shadows')

    @field_validator("datasets", mode="before")
    @classmethod
    def _names_or_shares(cls, given: Any) -> Any:
        """Checked here, as pydantic would complain once for each type of the union."""
        kind: Any = dict[str, Positive] if isinstance(given, Mapping) else Texts
        names = TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False)).validate_python(given)
        if (cls.needs_datasets and not names) or len(set(names)) < len(names):
            raise ValueError("should name each dataset once. To weigh them, give a table of shares")
        return names

    @model_validator(mode="after")
    def _temperature_samples(self) -> "StudentConfig":
        if self.sampling_temperature and not self.sample:
            raise ValueError("sampling_temperature does nothing without sample = true")
        return self

    @field_validator("precision")
    @classmethod
    def _own_learners_use_float32(cls, precision: str, info: ValidationInfo) -> str:
        """Mixed precision would round their values, which ours take care to keep in float32."""
        return "float32" if precision == "auto" and ":" in info.data.get("algo", "") else precision

    @model_validator(mode="after")
    def _window_and_needs_are_usable(self) -> "StudentConfig":
        field = type(self).model_fields.get("window")
        single_steps = self.window is None and not (field and field.annotation is int)
        if not (single_steps or (isinstance(self.window, Integral) and int(self.window) > 0)):
            raise ValueError(f"window should be a number of steps, not {self.window!r}")
        if isinstance(self.needs, str) or not isinstance(self.needs, Collection):
            raise ValueError(f"needs should be a tuple of columns' names, not {self.needs!r}")
        return self

    @property
    def batch_columns(self) -> tuple[str, ...]:
        """Those that it reads beside `observations`, `actions` and `weights`."""
        return (*self.needs, "logits") if self.labels == "probabilities" else tuple(self.needs)

    def require_columns(self, columns: Collection[str], endings: Any, owner: str) -> None:
        """Of a dataset with these episodes' endings. Its `columns` are its extras and rewards."""
        for name in self.batch_columns:
            source = "rewards" if name in FROM_REWARDS else name
            if source not in (*ALWAYS_THERE, *columns):
                raise InputError(
                    f"'{self.algo}' needs {source}, which {owner} does not record. "
                    "Plain 'bc' needs only actions."
                )
        unknown = (endings == "unknown").mean() > 0.5 and not self.assumed_ending()
        if unknown and "terminated" in self.needs:
            way_on = " Set its unknown_endings to 'terminated' or 'truncated'."
            raise InputError(
                f"'{self.algo}' needs to know how episodes ended, which most of {owner} does not "
                f"record.{way_on if hasattr(self, 'unknown_endings') else ''}"
            )

    def with_values(self, **values: Any) -> Self:
        """A copy with values that the user did not give, and that do not count as given."""
        return self.model_construct(set(self.model_fields_set), **dict(self) | values)

    def for_schema(self, schema: "Schema", reordered: bool = False) -> Self:
        """With what the schema adds to its settings. `reordered`: from some dataset's order."""
        return self

    def for_steps(self, steps: int) -> Self:
        """With what follows from the size of its datasets."""
        return self

    # What a learner asks of the data and the loop. Override these.

    def column_windows(self, observation_space: "Space") -> Mapping[str, Window]:
        """By column. With one for `pictures`, these come apart from `observations`, as bytes."""
        if self.window is None:
            return {}
        window = Window(self.window // 2, (self.window - 1) // 2, "shift")
        return dict.fromkeys(("observations", "actions", "logits", *self.needs), window)

    def choose_episodes(
        self, lengths: Sequence[int], returns: Sequence[float] | None
    ) -> Sequence[int]:
        """Those that it learns from, of the episodes that are not held out."""
        return range(len(lengths))

    def assumed_ending(self) -> Literal["terminated", "truncated"] | None:
        """Of episodes whose ending was not recorded."""
        return None

    def averaging_rate(self) -> float:
        """How far each update moves the weights that are kept towards the trained ones; or 0."""
        return 0.0

    def code_references(self) -> tuple[str, ...]:
        """Code that its settings name, which its cache key must cover."""
        return ()


def windows_of(config: StudentConfig, observation_space: "Space") -> dict[str, Window]:
    """`column_windows`, which a user's config may make a method, a property or a dict."""
    given: Any = config.column_windows
    if callable(given):
        given = given(observation_space) if inspect.signature(given).parameters else given()
    columns = ("observations", "pictures", "actions", "logits", *config.needs)
    for name in given:
        if name not in columns:
            raise InputError(
                f"{config.algo}: column_windows names '{name}', which is not in its batches. "
                f"Add it to `needs`, or leave it out. {suggest(name, columns)}"
            )
    return {name: Window(*window) for name, window in given.items()}
