"""Look after a cache folder and its host. Keywords are the settings, and each call is safe beside running engines."""

from kvkeep.operations.clearing import clear
from kvkeep.operations.diagnosis import doctor
from kvkeep.operations.survey import status
from kvkeep.operations.verification import verify

__all__ = ["clear", "doctor", "status", "verify"]
