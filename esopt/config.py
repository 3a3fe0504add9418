"""Settings of evolution strategies."""

import dataclasses
from typing import Any

from esopt import schedules
from esopt.core.errors import UserError
from esopt.core.options import Options, option


@dataclasses.dataclass(frozen=True, kw_only=True)
class Noise(Options):
    """How to perturb the weights: the `es.*` fields population, rank, host_center, antithetic, scale and trainable.

    You can pass a config's `es` wherever a `Noise` is expected.
    """

    population: int = option(
        32, "Members in a generation, counting both signs of a pair. If they share tasks, 16 by default.", at_least=2
    )
    rank: int = option(1, "Rank of each matrix's noise; 0 is dense noise.", at_least=0)
    host_center: bool = option(
        False,
        "With dense noise, keep the unperturbed weights in host memory during rollouts. Results are identical, and a "
        "CPU saves nothing. It costs a transfer of the model for each member, and one each way for each generation. "
        "On a GPU, XLA caps this memory at 64 GB. The esopt command lifts the cap; in Python, set "
        "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB.",
        resumable=True,
    )
    antithetic: bool = option(True, "Members 2j and 2j + 1 get opposite noise. False is one-sided.")
    scale: str = option(
        "attention",
        "relative makes σ and α multiples of each tensor's starting RMS. attention does too, but gives a quarter of "
        "that to the other tensors, if attention's matrices are trained. absolute uses them as they are.",
        choices=("attention", "relative", "absolute"),
    )
    trainable: str = option(
        ".*", "Train only tensors whose Hugging Face name contains a match of this regular expression, e.g. mlp."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.antithetic and self.population % 2:
            raise UserError(
                f"population must be even, since antithetic members come in pairs; not {self.population}. "
                f"Use {self.population - 1} or {self.population + 1}, or turn antithetic off."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adaptation(Options):
    """What ES may choose for itself. You can pass a config's `es` wherever an `Adaptation` is expected."""

    shared_tasks: bool = option(
        False, "All members play the same tasks, as one-sided members always do. Otherwise each pair has its own."
    )
    retries: bool = option(True, "Pairs with their own tasks play unsolved ones again, as far as others were solved.")
    break_ties: bool = option(
        True, "Of two members that write the same, prefer the one that was surer of a success, or less of a failure."
    )
    step_factor: float = option(1.0, "Multiplies an α that the run chooses.", above=0)
    calibrate: bool = option(
        False,
        "Adapt σ even though you set it. Your values are then where it starts. With one-sided members, six generations "
        "at 1/8 to 4 times σ instead choose one factor for σ and α, before the first step.",
    )
    probed: bool = option(False, "es.calibrate uses those six generations for pairs too, as release 0.1's runs do.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ESConfig(Adaptation, Noise):
    sigma_start: float | None = option(
        None, "σ, the size of the noise, in the first generation. Unset: 0.06, and the run adapts it.", above=0
    )
    sigma_end: float | None = option(None, "σ in the last generation. Unset: half of the first.", at_least=0)
    schedule: str = option(
        "cosine",
        "How σ goes from start to end. constant keeps it at the start, and does not adapt it.",
        choices=("cosine", "linear", "constant"),
    )
    warmup_steps: int = option(0, "Generations for which σ stays at sigma_start.", at_least=0)
    step_size: float | None = option(
        None,
        "The step size α, or the optimiser's learning rate. Unset: the run chooses α, and an optimiser gets 0.03.",
        at_least=0,
    )
    shaping: str = option(
        "zscore",
        "Turns the members' rewards [P] into weights [P]. FILE.py:f names your own function. Unless a built-in "
        "shaping centres the weights, excluding a member also excludes its antithetic partner.",
        choices=("zscore", "centered_rank", "centered", "none"),
        takes_code=True,
    )
    optimizer: str | None = option(
        None,
        "An optax optimiser that needs only gradients, such as adam. It gets the negated ES direction, and sees each "
        "tensor in units of its scale. Its state and a float32 copy of the model take memory. Unset: the stateless "
        "update, which equals sgd.",
    )
    optimizer_args: dict[str, Any] = option({}, "The optimiser's other arguments, as JSON.")
    decay_to_start: float = option(
        0.0,
        "Each update also moves this share of the way back to the starting weights, read from disk.",
        at_least=0,
        at_most=1,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.optimizer_args and not self.optimizer:
            raise UserError("optimizer_args has no optimiser to go to. Set es.optimizer, for example to sgd.")

    def why_ignored(self, field: str) -> str | None:
        if field == "probed" and not self.calibrate:
            return "es.calibrate is false"
        if field == "step_factor" and (self.step_size is not None or self.optimizer):
            return "es.step_size or es.optimizer is set"
        if field in ("retries", "break_ties") and not self.antithetic:
            return "es.antithetic is false"
        return "es.shared_tasks is true" if field == "retries" and self.shared_tasks else None

    @property
    def sigma(self) -> schedules.Anneal:
        """σ's schedule. It is adapted unless it is constant, or one of its ends is set."""
        is_free = self.sigma_start is None and self.sigma_end is None and self.schedule != "constant"
        kind = schedules.Adapted if is_free else schedules.Anneal
        start = self.sigma_start or 0.06
        end = start / 2 if self.sigma_end is None else self.sigma_end
        return kind(start, end, self.schedule, self.warmup_steps)

    @property
    def learning_rate(self) -> float:
        """Of the optimiser."""
        return 0.03 if self.step_size is None else self.step_size
