"""To be deleted with its last caller."""

from .startup import head_start as head_start
