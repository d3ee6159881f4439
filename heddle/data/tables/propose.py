"""The name by which `heddle-init` finds its code."""

from heddle.data.tables.init.proposal import write_proposal

__all__ = ["write_proposal"]
