import json

import pytest

from esopt.core.errors import UserError
from esopt.rl import seeds
from esopt.rl.config import EnvConfig
from esopt.rl.envs import registry
from esopt.rl.envs.pool import EnvPool
from esopt.rl.envs.text import running_total, sudoku_grids
from esopt.rl.envs.text.sudoku import Sudoku, parse_move
from esopt.rl.envs.text.sudoku_files import read_puzzles
from tests.support.runs import ENVS

PUZZLES = tuple(sudoku_grids.generate(seed, blanks) for seed, blanks in enumerate([5, 10, 5]))
NESTED = [[list(puzzle[start : start + 9]) for start in range(0, 81, 9)] for puzzle in PUZZLES]
COMPACT = ["".join(map(str, puzzle)) for puzzle in PUZZLES]
JSON_LINES = "".join(json.dumps({"id": "é", "puzzle": rows}, ensure_ascii=False) + "\n" for rows in NESTED)


def test_running_total_builds_on_the_agents_own_answer():
    env = running_total.RunningTotal()
    first, second, third, fourth = running_total.sequences(3, "train")[0]
    assert env.reset(seed=0)[0] == f"{first}+{second}?"
    assert env.step("Answer: 0")[:3] == (f"0+{third}?", 0, False)
    assert env.step(f"Answer: {third}")[:3] == (f"{third}+{fourth}?", 1 / 3, False)
    assert env.step(f"Answer: {third + fourth}")[1:] == (1 / 3, True, False, {"success": False})


@pytest.mark.parametrize("horizon", range(1, 7))
def test_running_total_can_be_solved_and_holds_episodes_out(horizon):
    dialogues = {"train": set(), "eval": set()}
    for split, seen in dialogues.items():
        env = registry.factory(EnvConfig(horizon=horizon), split)()
        for seed in range(env.num_tasks):
            questions, done = [env.reset(seed=seed)[0]], False
            while not done:
                question, _, done, _, info = env.step(str(sum(map(int, questions[-1][:-1].split("+")))))
                questions.append(question)
            assert info["success"] and len(questions) == horizon + 1
            seen.add(tuple(questions))
    assert dialogues["eval"] and not dialogues["eval"] & dialogues["train"]


def test_training_seeds_are_consecutive_and_never_evaluation_seeds():
    first, second = seeds.training_tasks(7, 0, 4), seeds.training_tasks(7, 1, 4)
    assert first.stop == second.start and first != seeds.training_tasks(8, 0, 4)
    assert first.start > seeds.evaluation_tasks(10**6, None)[-1]
    assert seeds.evaluation_tasks(64, 42) == range(42)


@pytest.mark.parametrize(
    ("reply", "move"),
    [
        ("set 1 2 3", (1, 2, 3)),
        ('4 5 6 {"row": 1, "col": 2, "value": "3"}', (1, 2, 3)),
        ('{"r": 0, "c": 12, "v": 3}', (0, 12, 3)),
        ('{"row": 1} 4 5 6', (1, 4, 5)),
        ("I see 7 8 9.\nPLACE 1, 2, 3", (1, 2, 3)),
        ("fill 1 2\n3", (1, 2, 3)),
        ("in 9 9 9 turns R1 C2 = 3", (1, 2, 3)),
        ("set 10 2 3", None),
        ("set 123", None),
        ("", None),
    ],
)
def test_sudoku_moves_are_parsed_as_in_the_paper(reply, move):
    assert parse_move(reply) == move


def right_moves(env):
    for cell in [cell for cell, digit in enumerate(env.board) if not digit]:
        for digit in range(1, 10):
            if sudoku_grids.conflict([*env.board[:cell], digit, *env.board[cell + 1 :]]) is None:
                yield cell // 9 + 1, cell % 9 + 1, digit
                break


def test_sudoku_pays_only_for_a_solved_board():
    env = Sudoku(horizon=3)
    env.reset(seed=0)
    results = [env.step("set {} {} {}".format(*move))[1:4] for move in right_moves(env)]
    assert results == [(0, False, False), (0, False, False), (1, True, False)]


def test_a_wrong_sudoku_digit_is_accepted_and_final():
    env = Sudoku(horizon=2)
    env.reset(seed=0)
    (row, column, digit), last = right_moves(env)
    assert f"r{row}c{column} now holds {digit % 9 + 1}." in env.step(f"set {row} {column} {digit % 9 + 1}")[0]
    feedback, *_, info = env.step(f"set {row} {column} {digit}")
    assert "earlier" in feedback and info["invalid_action"]
    assert env.step("set {} {} {}".format(*last))[1:] == (0, True, False, {"success": False, "invalid_action": False})


def test_bad_sudoku_moves_use_up_three_turns_a_blank():
    env = Sudoku(horizon=1)
    prompt, _ = env.reset(seed=0)
    assert env.board[0] and "turn 1, blanks left: 1" in prompt
    reasons = {"hello": "no move", '{"r": 0, "c": 1, "v": 1}': "between 1 and 9", "set 1 1 1": "clues"}
    for turn, (reply, reason) in enumerate(reasons.items(), 1):
        prompt, *result, _ = env.step(reply)
        assert reason in prompt and result == [0, False, turn == 3] and tuple(env.board) == env.puzzle


def test_generated_puzzles_are_valid_and_distinct():
    assert all(sudoku_grids.is_solved(sudoku_grids.generate(seed, 0)) for seed in range(50))
    puzzles = {sudoku_grids.generate(seed, 15) for seed in range(200)}
    assert len(puzzles) == 200 and {puzzle.count(0) for puzzle in puzzles} == {15}


@pytest.mark.parametrize(
    "content",
    [
        *(JSON_LINES.encode(name) for name in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")),
        JSON_LINES.replace("\n", "\r\n\r\n").replace('"puzzle"', '"Puzzle"').encode(),
        json.dumps([{"puzzle": text} for text in COMPACT], indent=2).encode(),
        json.dumps(NESTED).encode(),
        "\r".join(["# mine", *COMPACT]).replace("0", ".").encode(),
        "\n".join(";".join(text) for text in COMPACT).encode(),
        "\n".join(["My puzzles, 2026", "", *COMPACT]).encode(),
        "\r\n".join(["Export;;", "Id;Puzzle;Solution", *(f"1;{text};x" for text in COMPACT), ";;"]).encode("utf-16"),
        "\n".join(map(json.dumps, NESTED)).encode(),
        json.dumps({"data": [{"puzzle": rows} for rows in NESTED]}, indent=1).encode(),
    ],
    ids=range(15),
)
def test_puzzle_files_as_people_save_them(tmp_path, content):
    (tmp_path / "puzzles").write_bytes(content)
    assert read_puzzles(str(tmp_path / "puzzles")) == PUZZLES


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"puzzle": [[1', "not valid JSON"),
        ('{"board": 1}', 'no "puzzle"'),
        ('{"puzzle": null}', "is null"),
        (COMPACT[0][1:], "80 cells"),
        ("x" + COMPACT[0][1:], "'x' is not a digit"),
        ("11" + "." * 79, "twice in row 1"),
        (json.dumps([[1, 2], *NESTED[0][1:]]), "row 1 does not have 9"),
        ("".join(map(str, sudoku_grids.generate(0, 0))), "no blank"),
    ],
    ids=range(8),
)
def test_a_malformed_puzzle_line_is_named(tmp_path, line, cause):
    (tmp_path / "bad.jsonl").write_text(f"{COMPACT[0]}\n\n{line}\n")
    with pytest.raises(UserError, match=f"bad.jsonl, line 3: .*{cause}"):
        read_puzzles(str(tmp_path / "bad.jsonl"))


def test_json_lists_of_puzzles(tmp_path):
    rows = [COMPACT[0][start : start + 9] for start in range(0, 81, 9)]
    (tmp_path / "nine").write_text(json.dumps([rows] * 9))
    assert read_puzzles(str(tmp_path / "nine")) == PUZZLES[:1] * 9
    (tmp_path / "broken").write_text(f'[\n"{COMPACT[0]}",\n"{COMPACT[1]}" x\n]')
    with pytest.raises(UserError, match="line 3: it is not valid JSON"):
        read_puzzles(str(tmp_path / "broken"))


def test_the_horizon_selects_from_a_puzzle_file(tmp_path):
    (tmp_path / "puzzles").write_text(JSON_LINES, encoding="utf-8")
    env = Sudoku(horizon=5, task_file=str(tmp_path / "puzzles"))
    env.reset(seed=3)
    assert (env.num_tasks, env.puzzle) == (2, PUZZLES[2])
    with pytest.raises(UserError, match=r"one of \[5, 10\]"):
        Sudoku(horizon=7, task_file=str(tmp_path / "puzzles"))


def test_a_users_factory_gets_only_what_the_config_gives():
    config = EnvConfig(name=f"{ENVS}:Letters", horizon=7, args={"context": "fresh"}, eval_args={"horizon": 9})
    assert registry.factory(EnvConfig(name="tests.support.envs:Letters"), "train").keywords == {}
    assert registry.factory(config, "train").keywords == {"horizon": 7, "context": "fresh"}
    assert registry.factory(config, "eval").keywords == {"horizon": 9, "context": "fresh"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "sudok"}, "Did you mean sudoku"),
        ({"name": "nowhere.py:Env"}, "no file nowhere.py"),
        ({"name": "no_such_module:Env"}, "ModuleNotFoundError"),
        ({"name": f"{ENVS}:Letter"}, "Did you mean Letters"),
        ({"name": f"{ENVS}:Letters", "train_file": "x"}, "unexpected keyword argument 'task_file'"),
        ({"name": f"{ENVS}:Letters", "args": {"context": "all"}}, "context must be one of"),
        ({"name": "sudoku", "train_file": "nowhere.jsonl"}, "Cannot read nowhere.jsonl"),
        ({"horizon": 9}, "1 to 6"),
        ({"args": {"split": "test"}}, "train or eval"),
    ],
)
def test_an_environment_that_cannot_start(settings, message):
    config = EnvConfig(**settings)
    with pytest.raises(UserError, match=message):
        EnvPool(registry.factory(config, "train"), config)
