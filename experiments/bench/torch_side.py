"""The peer for ES: the loop as it is usually written with PyTorch and transformers.

It does our generation's work: antithetic pairs, so one draw per pair in the update, noise relative to each tensor's
size, and each member's tasks as one batch with a KV cache that is kept across turns.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers
import transformers.models.llama.modeling_llama  # Imported lazily, it would count as the job's memory.

from esopt import noise, shaping
from esopt.config import ESConfig
from esopt.experiments.bench import workload
from esopt.experiments.bench.harness import Counts, Job, Learner
from esopt.experiments.configs.schema import Config
from esopt.models.hf import hub
from esopt.models.model import Model
from esopt.models.sampler import stopping
from esopt.models.sampler.scheduler import Reply
from esopt.rl import seeds, trajectory
from esopt.rl.envs import protocol, registry
from esopt.rl.rollout.episode import Episode
from esopt.rl.trajectory import Trajectory


def load(name: str, dtype: str) -> Any:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(hub.locate(name)[0], dtype=getattr(torch, dtype))
    model.generation_config = transformers.GenerationConfig()
    return model.to("cuda" if torch.cuda.is_available() else "cpu")


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


class Loop:
    def __init__(self, model: Any, config: ESConfig, seed: int) -> None:
        self._model, self._config, self._seeds = model, config, itertools.count(seed << 20)
        self._scales = [
            max(tensor.detach().square().mean().sqrt().item(), noise.RMS_FLOOR) for tensor in model.parameters()
        ]

    def _draws(self, seed: int) -> Iterator[torch.Tensor]:
        generator = torch.Generator(self._model.device).manual_seed(seed)
        for tensor in self._model.parameters():
            yield torch.randn(tensor.shape, generator=generator, dtype=tensor.dtype, device=tensor.device)

    def _add_noise(self, seed: int, size: float) -> None:
        for tensor, scale, drawn in zip(self._model.parameters(), self._scales, self._draws(seed), strict=True):
            tensor.add_(drawn, alpha=size * scale)

    def generation(self, sigma: float, fitness: Callable[[], float]) -> None:
        config, rewards = self._config, []
        pairs = [next(self._seeds) for _ in range(config.population // 2)]
        with torch.inference_mode():
            for seed in pairs:
                for size in (sigma, -2 * sigma):
                    self._add_noise(seed, size)
                    rewards.append(fitness())
                self._add_noise(seed, sigma)
            weights = shaping.member_weights(np.array(rewards), shaping.load(config.shaping))
            for seed, difference in zip(pairs, weights[::2] - weights[1::2], strict=True):
                if difference:
                    self._add_noise(seed, config.learning_rate * difference / config.population)
        synchronize()


def generations(work: workload.Workload) -> Job:
    model, config = load(work.model, work.dtype), ESConfig(population=work.members)
    ids = workload.prompts(model.config.vocab_size, work.tasks, work.prompt_tokens)
    prompts = torch.as_tensor(ids, device=model.device)
    loop, written = Loop(model, config, 0), []

    def fitness() -> float:
        whole = model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=work.new_tokens)
        replies = whole[:, work.prompt_tokens :]
        written.append(replies.numel())
        return float(np.mean([workload.reward(reply) for reply in replies.tolist()]))

    def generation() -> Counts:
        written.clear()
        loop.generation(config.sigma.start, fitness)
        return {"generated_tokens": sum(written)}

    return generation


class _Dialogues:
    """A batch whose contexts only grow. Every turn is one call of `generate`."""

    def __init__(self, model: Any, rows: int, stops: list[int], max_new_tokens: int | None) -> None:
        self._model, self._stops, self._max_new_tokens = model, stops, max_new_tokens
        self._cache, self._held = transformers.DynamicCache(), np.zeros((rows, 0), np.int64)  # -1 is padding.

    def keep(self, rows: list[int]) -> None:
        if len(rows) < len(self._held):
            self._cache.batch_select_indices(torch.tensor(rows, device=self._model.device))
            self._held = self._held[rows]

    def replies(self, contexts: list[list[int]]) -> list[Reply]:
        unread = [context[count:] for context, count in zip(contexts, (self._held >= 0).sum(axis=1), strict=True)]
        padded = [[-1] * (max(map(len, unread)) - len(ids)) + ids for ids in unread]
        ids = torch.as_tensor(np.hstack([self._held, padded]), device=self._model.device)
        whole = self._model.generate(
            ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            cache=self._cache,
            max_new_tokens=self._max_new_tokens,
            eos_token_id=self._stops,
            pad_token_id=self._stops[0],
        )
        written = whole[:, ids.shape[1] :].cpu().numpy()
        is_stop = np.isin(written, self._stops)
        written = np.where(is_stop.cumsum(axis=1) > is_stop, -1, written)
        self._held = np.hstack([self._held, padded, written[:, :-1]])
        return [Reply(ids, [0.0] * len(ids), ids[-1] in self._stops) for ids in (r[r >= 0].tolist() for r in written)]


def player(model: Any, config: Config) -> Callable[[registry.Split, Sequence[int]], list[Trajectory]]:
    """Plays tasks greedily, with the prompts of our own run."""
    chat, rules = Model.find(config.model).chat, protocol.Rules.of(registry.factory(config.env, "eval")())
    table = chat.stop_table(model.config.vocab_size, (), rules.stop_strings)
    stops = np.flatnonzero(table[stopping.START] == stopping.STOPPED).tolist()

    def play(split: registry.Split, tasks: Sequence[int]) -> list[Trajectory]:
        make = registry.factory(config.env, split)
        games = [(make(), Episode(task, chat, rules, model.config.max_position_embeddings)) for task in tasks]
        for env, episode in games:
            episode.begin(protocol.checked_opening(env, episode.seed))
        active, dialogues = games, _Dialogues(model, len(games), stops, rules.max_new_tokens)
        while rows := [row for row, (_, episode) in enumerate(active) if episode.outcome is None]:
            active = [active[row] for row in rows]
            dialogues.keep(rows)
            replies = dialogues.replies([episode.context for _, episode in active])
            for (env, episode), reply in zip(active, replies, strict=True):
                episode.advance(protocol.checked_step(env, episode.record_reply(reply)))
        return [episode.trajectory() for _, episode in games]

    return play


def learner(config: Config) -> Learner:
    model = load(config.model.name, config.model.dtype)
    play, loop = player(model, config), Loop(model, config.es, config.seed)
    num_tasks = protocol.Rules.of(registry.factory(config.env, "eval")()).num_tasks

    def step(index: int) -> int:
        tasks, scores = seeds.training_tasks(config.seed, index, config.tasks_per_step), []

        def fitness() -> float:
            scores.append(trajectory.summarise(play("train", tasks)))
            return scores[-1]["reward"]

        loop.generation(config.es.sigma(index, config.steps), fitness)
        return int(sum(score["episodes"] for score in scores))

    held_out = seeds.evaluation_tasks(config.eval_tasks or num_tasks or 1, num_tasks, is_shuffled=True)
    return Learner(step, lambda: trajectory.summarise(play("eval", held_out)))
