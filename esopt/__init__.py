"""Evolution strategies for language-model agents. The names in `__all__` are the public API."""

from etils import epy

__version__ = "0.1.0"

__all__ = [
    "ES",
    "Adaptation",
    "AddOn",
    "Algorithm",
    "CoPE",
    "Config",
    "Critic",
    "LoRA",
    "Model",
    "Noise",
    "SNRFilter",
    "SkillGate",
    "StepInfo",
    "StepReport",
    "Trajectory",
    "UserError",
    "advantages",
    "algorithms",
    "evaluate",
    "evolution_strategy",
    "export",
    "generate",
    "load_config",
    "load_model",
    "losses",
    "perturb",
    "plan",
    "policy_gradient",
    "read_metrics",
    "read_transcripts",
    "replay",
    "report",
    "returns",
    "rollout",
    "schedules",
    "shaping",
    "sweep",
    "token_batch",
    "train",
]

# Each is imported on first use, so that `import esopt` and `esopt --help` do not load JAX.
with epy.lazy_api_imports(globals()):
    from esopt import schedules, shaping
    from esopt.algorithm import EvolutionStrategy as evolution_strategy
    from esopt.ask_tell import ES
    from esopt.config import Adaptation, Noise
    from esopt.core.errors import UserError
    from esopt.experiments.build import algorithms
    from esopt.experiments.build.pieces import load_model, rollout
    from esopt.experiments.configs.load import load_config
    from esopt.experiments.configs.schema import Config
    from esopt.experiments.evaluate import evaluate, generate
    from esopt.experiments.export import export, replay
    from esopt.experiments.memory_plan.plan import plan
    from esopt.experiments.reports.run_report import report
    from esopt.experiments.run.logger import read_metrics, read_transcripts
    from esopt.experiments.sweep.runner import sweep
    from esopt.experiments.train import train
    from esopt.models.config import LoRAConfig as LoRA
    from esopt.models.model import Model
    from esopt.population import perturb
    from esopt.rl import advantages, losses
    from esopt.rl.algorithm import Algorithm, StepInfo, StepReport
    from esopt.rl.policy_gradient.algorithm import PolicyGradient as policy_gradient
    from esopt.rl.policy_gradient.batch import AddOn
    from esopt.rl.policy_gradient.cope import CoPE
    from esopt.rl.policy_gradient.critic import Critic
    from esopt.rl.policy_gradient.packing import token_batch
    from esopt.rl.policy_gradient.skillgate import SkillGate
    from esopt.rl.policy_gradient.snr_filter import SNRFilter
    from esopt.rl.trajectory import Trajectory, returns


def __dir__() -> list[str]:
    return __all__
