"""Look after a cache folder and its host. Keywords are the settings, and each call is safe beside running engines."""

from kvkeep.operations.diagnosis import doctor
from kvkeep.operations.maintenance import clear, status, verify
from kvkeep.operations.pruning import prune

__all__ = ["clear", "doctor", "prune", "status", "verify"]
