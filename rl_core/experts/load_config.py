"""The settings of an expert that the user brings."""

from ..base.config import Texts
from ..base.expert_config import ExpertConfig

SCRIPTED = "scripted"


class LoadConfig(ExpertConfig):
    algo: str = "load"
    source: str
    """A `models:/…` URI, a policy folder, a Stable-Baselines3 zip, `my_policy.py:act`, or
    `scripted` for the simulator's own expert. A folder or zip may also be given by URL, or in an
    archive."""
    files: Texts = ()
    """Files or folders that `my_policy.py` reads. Changing one reruns the stage."""
    trust: bool = False
    """Run the code that a model from elsewhere bundles."""
