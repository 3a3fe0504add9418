"""The prompt learners, each a function from a config, with the settings that it refuses."""

import dataclasses
import functools

from absl import logging

from esopt.algorithm import EvolutionStrategy
from esopt.core.errors import UserError
from esopt.experiments.build import algorithms, source_run
from esopt.experiments.configs.schema import Config, es_settings, needs_model
from esopt.experiments.run.budget import Budget
from esopt.prompts.combee.algorithm import Combee
from esopt.prompts.eoh.algorithm import EoH
from esopt.prompts.trace2skill.algorithm import Trace2Skill


def combee(config: Config) -> Combee:
    return Combee(config.combee, config.writer, config.env.prompt_file, config.tasks_per_step)


def trace2skill(config: Config) -> Trace2Skill:
    settings, strategy = config.trace2skill, _strategy(config)
    if settings.source and strategy:
        raise UserError(
            "The weights of trace2skill.source are not trained further. Leave out trace2skill.es; or export that run, "
            "and name the export in model.name."
        )
    read_source = functools.partial(source_run.read, config)
    learner = Trace2Skill(settings, config.writer, strategy, config.env.prompt_file, read_source)
    learner.trains_weights |= settings.source is not None and needs_model(config)
    if not (settings.every or settings.source or Budget(config, learner).foresees_last_step()):
        raise UserError(
            "trace2skill distils in the last step, and under this budget it cannot know which that is. Set "
            "--config.trace2skill.every, or give the budget in steps, or in the episodes of two steps or more."
        )
    return learner


def eoh(config: Config) -> EoH:
    if config.env.name.lower() == "admissible_set" and config.env.args and not config.env.eval_args:
        warning = "With env.args alone, evaluation uses the training instance. Give env.eval_args another n and w."
        logging.log_first_n(logging.WARNING, warning, 1)
    if config.eoh.es and config.es.calibrate:
        raise UserError("es.calibrate compares replies to training tasks, and eoh has none. Leave it out.")
    if config.eoh.es and config.es.antithetic and config.eoh.mutants % 2:
        raise UserError("Antithetic members come in pairs. Make eoh.mutants even, or set es.antithetic to false.")
    return EoH(config.eoh, config.writer, _strategy(config))


def _strategy(config: Config) -> EvolutionStrategy | None:
    if (settings := es_settings(config)) is None:
        return None
    if not needs_model(config):
        raise UserError(
            f"ES cannot reach the weights of an endpoint. Set --config.{config.algorithm}.es=false, or leave out "
            f"writer.{'plays' if config.writer.plays else 'url'}."
        )
    return algorithms.es(dataclasses.replace(config, es=settings))
