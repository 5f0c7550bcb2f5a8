"""The wall-clock limit `config.max_minutes`."""

import math
import time
from dataclasses import dataclass, field

# The time for a command's imports before the budget starts, and for its report and exit.
_OVERHEAD_SECONDS = 8.0
# The final evaluation gets at least this fraction of the budget.
_EVALUATION_FRACTION = 0.1


@dataclass
class TimeBudget:
    """The deadlines of one command, as values of `time.monotonic`.

    Attributes:
        max_minutes: The limit, or 0 for none.
        start_time: When the command began.
        validation_seconds: The longest validation so far, which predicts the time for the last.
    """

    max_minutes: float = 0
    start_time: float = field(default_factory=time.monotonic)
    validation_seconds: float = 0

    @property
    def evaluation_deadline(self) -> float:
        """The time after which the final evaluation starts no further example."""
        if not self.max_minutes:
            return math.inf
        return self.start_time + 60 * self.max_minutes - _OVERHEAD_SECONDS

    def get_training_seconds(self) -> float:
        """Return the time that is left for training, after a reserve for the final scores."""
        reserve = max(_EVALUATION_FRACTION * 60 * self.max_minutes, 2 * self.validation_seconds)
        return self.evaluation_deadline - reserve - time.monotonic()

    def has_training_time(self, seconds: float = 0) -> bool:
        """Return whether more than `seconds` are left for training."""
        return self.get_training_seconds() > seconds
