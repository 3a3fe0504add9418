"""Trace2Skill as an algorithm of the training loop: one set of rollouts updates the weights, by ES, and a skill."""

import functools
from collections.abc import Callable, Sequence

from absl import logging

from esopt.algorithm import EvolutionStrategy
from esopt.core.errors import UserError
from esopt.models.decoder import Params
from esopt.prompts.config import Trace2SkillConfig, WriterConfig
from esopt.prompts.learner import Comparison, Learned, PromptLearner, PromptState
from esopt.prompts.trace2skill import distillation
from esopt.rl.algorithm import RolloutFn, RunContext, StepInfo, StepReport
from esopt.rl.rollout import instructions, transcripts
from esopt.rl.rollout.engine import Unperturbed
from esopt.rl.rollout.transcripts import Transcript

_FRONT_MATTER = "---\nname: distilled-skill\ndescription: Lessons that Trace2Skill drew from an agent's episodes.\n---"


def newest(traces: Sequence[Transcript], most: int) -> list[Transcript]:
    """Half failures and half successes, as far as there are both."""
    failures, successes = (
        [trace for trace in reversed(traces) if bool(trace["success"]) == kind] for kind in (False, True)
    )
    failures = failures[: most - min(len(successes), most // 2)]
    return [*reversed(failures), *reversed(successes[: most - len(failures)])]


class Trace2Skill(PromptLearner):
    """`read_source` gives another run's traces, which the first step distils, and whether that run has weights."""

    file_name = "SKILL.md"

    def __init__(
        self,
        config: Trace2SkillConfig,
        writer: WriterConfig,
        strategy: EvolutionStrategy | None,
        prompt_file: str | None,
        read_source: Callable[[], tuple[Sequence[Transcript], bool]],
    ) -> None:
        super().__init__(writer, strategy)
        self._config, self._prompt_file, self._read_source = config, prompt_file, read_source
        self.has_common_start = config.source is None

    def setup(self, run: RunContext) -> None:
        super().setup(run)
        self._saved, source_is_tuned = self._read_source()
        self._is_tuned = source_is_tuned or self._strategy is not None
        front_matter, body = instructions.split_front_matter(instructions.read(self._prompt_file))
        self._front_matter = front_matter or _FRONT_MATTER
        self._start = self._document(body.split("\n") if body else [])
        if (lines := distillation.length(body.split("\n"))) > self._config.max_lines:
            raise UserError(f"env.prompt_file has {lines} lines. Raise --config.trace2skill.max_lines to that or more.")

    def init(self, params: Params) -> PromptState:
        return self._first_state(params, Learned(self._start, {"traces": []}))

    def comparisons(self, state: PromptState) -> dict[str, Comparison]:
        cells = {"base": Comparison(True, self._start)}
        if self._is_tuned:
            cells |= {"base_skill": Comparison(True, state.learned.document), "tuned": Comparison(False, self._start)}
        return cells

    def step(self, state: PromptState, info: StepInfo, rollout_fn: RolloutFn) -> tuple[PromptState, StepReport]:
        config, step, document = self._config, info.step + 1, state.learned.document
        guided, generation = functools.partial(rollout_fn, document=document), None
        if self._strategy:
            generation = self._strategy.explore(state.for_es, info, guided)
            report = StepReport(generation.episodes, {}, None, generation.probes)
        else:
            report = StepReport(guided(Unperturbed(state.params))[0], {}, None)

        fresh = transcripts.traces(step, report.episodes, len(report.episodes))
        from_source = step == 1 and bool(self._saved)
        traces = newest(self._saved if from_source else [*state.learned.memory["traces"], *fresh], config.traces)
        writer, body = self._step_writer(state, info), instructions.split_front_matter(document)[1]
        skill = body.split("\n") if body else []
        if from_source or step >= info.total_steps or (config.every and step % config.every == 0):
            if (distilled := distillation.distil(skill, traces, writer, config.max_lines)) is None:
                logging.warning("Step %d drew no edit from its %d traces, so the skill stays.", step, len(traces))
            else:
                skill, traces = distilled, []

        # The update comes last: it donates the weights, which must survive a failure of the distillation.
        if self._strategy and generation:
            moved, report = self._strategy.update(state.for_es, generation)
            state = state.with_es(moved)
        metrics = {"skill/lines": distillation.length(skill)} | writer.metrics([*report.episodes, *report.probes])
        learned = Learned(self._document(skill), {"traces": traces})
        return state._replace(learned=learned), report._replace(metrics={**report.metrics, **metrics})

    def _document(self, skill: Sequence[str]) -> str:
        return "\n".join([self._front_matter, "", *skill, ""])
