"""Settings of what may be added to GRPO and PPO."""

import dataclasses

from esopt.core.errors import UserError
from esopt.core.options import Options, option

ADD_ONS = ("cope", "skillgate", "snr")  # Their groups of config fields.
COPE_WEIGHT = 0.01
_INSTRUCTION = (
    "This time, do not reason. List the action that you would take now and those that would come after it, "
    "{count} at most, each on its own line."
)
_SCORES = ("reward_std", "reward_mean", "entropy_mean", "entropy_std", "length")


@dataclasses.dataclass(frozen=True, kw_only=True)
class CoPEConfig(Options):
    weight: float = option(0.0, f"Weight of CoPE's forecast loss; 0 is off. The paper has {COPE_WEIGHT}.", at_least=0)
    k: int = option(2, "Actions to predict after the current one.", at_least=0)
    reduction: str = option(
        "sum",
        "sum adds up a success's turns and their target tokens, as the paper does. mean averages both, so that the "
        "loss does not grow with length, and needs a larger weight.",
        choices=("sum", "mean"),
    )
    instruction: str = option(_INSTRUCTION, "Asks for the forecast after a text observation. {count} is k + 1.")
    own_turn: bool = option(
        True,
        "The instruction is a user message of its own. If false, or if the chat template needs roles to alternate, it "
        "ends the observation.",
    )
    skip_invalid: bool = option(
        False, 'Forecasts look past the turns for which a text environment returned info["invalid_action"].'
    )
    imitate: bool = option(
        False, "The paper's ablation: in place of forecasts, train on the successes' replies as they were written."
    )

    @property
    def switches(self) -> list[str]:
        """The fields that turn it on."""
        return ["weight"] * (self.weight > 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SkillGateConfig(Options):
    weight: float = option(0.0, "Weight of the loss on skills' names; 0 is off. The paper has 0.2.", at_least=0)
    utility: str = option(
        "clean_oracle",
        "clean_oracle credits a read of the oracle only if it is the episode's only read. first_oracle, the paper's "
        "ablation, credits the first read of the oracle whatever else was read.",
        choices=("clean_oracle", "first_oracle"),
    )

    @property
    def switches(self) -> list[str]:
        return ["weight"] * (self.weight > 0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SNRConfig(Options):
    top_p: float = option(
        1.0,
        "Keep the fewest groups whose scores add up to this share of the total; 1 keeps all. With mass=linear the sum "
        "may fall short by 0.01, as in RAGEN.",
        above=0,
        at_most=1,
    )
    top_k: int = option(0, "Keep this many groups; 0 keeps all.", at_least=0)
    top_share: float = option(1.0, "Keep this share of the groups; 1 keeps all.", above=0, at_most=1)
    min_p: float = option(0.0, "Drop groups below this share of the top score; 0 keeps all.", at_least=0, at_most=1)
    include_zero: bool = option(True, "If false, groups with a score of 0 are dropped first.")
    mass: str = option("linear", "What top_p adds up: the scores, or their softmax.", choices=("linear", "softmax"))
    score: str = option(
        "reward_std",
        "What groups are ranked by. All but reward_std are the paper's ablations. Entropy is estimated from the "
        "sampled tokens.",
        choices=_SCORES,
    )
    keep: str = option("largest", "Which scores to keep; smallest is an ablation.", choices=("largest", "smallest"))
    scaling: str = option(
        "none",
        "Multiplies the outcome's advantages by the share of groups kept (linear), by its square root (sqrt), or by "
        "each group's score over the top score (soft). soft works without dropping any group.",
        choices=("none", "linear", "sqrt", "soft"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self._cuts) > 1:
            raise UserError(f"{self._cuts[0]} and snr.{self._cuts[1]} are two ways to choose the groups. Set only one.")
        if self.scaling == "soft" and self.score == "reward_mean":
            raise UserError("scaling=soft needs scores that cannot be negative. Choose another snr.score.")

    @property
    def _cuts(self) -> list[str]:
        off = {"top_p": 1, "top_k": 0, "top_share": 1, "min_p": 0}
        return [name for name, value in off.items() if getattr(self, name) != value]

    @property
    def switches(self) -> list[str]:
        return self._cuts + ["include_zero"] * (not self.include_zero) + ["scaling"] * (self.scaling == "soft")
