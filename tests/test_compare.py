import csv
import json
import signal
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from helpers import planned, quick_train, same, start, wait_until, weights
from toy_envs import Counter, Sampler, Shop

import steadydream
from steadydream import UsageError, settings
from steadydream.cli import main
from steadydream.envs.sources import identify
from steadydream.monitoring.logger import last_step
from steadydream.monitoring.summary import Run
from steadydream.studies.comparison import local, study
from steadydream.studies.comparison.design import make_design
from steadydream.studies.comparison.suite import Suite

STUDY = [
    "compare",
    "CartPole-v1",
    "--horizons",
    "2",
    "3",
    "--seeds",
    "1",
    "--config",
    "debug",
    "--logdir",
    "study",
    "--jobs",
    "1",
]
HOSTILE = "=SUM(1)<script>$\\x$/.."


def read_rows(folder="study"):
    with Path(folder, "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def write_study(curve, axes, seeds, solved=None, env="Toy-v0"):
    """A finished study whose runs have the evaluations `curve(cell)` at steps 10, 20 and 30."""
    design = make_design(
        settings.build({"env": env, "steps": 30, "eval.every": 10}),
        axes,
        seeds,
        solved,
    )
    Path("study").mkdir()
    design.write(Path("study"))
    for cell in design.cells():
        folder, returns = Path("study", cell.name), curve(cell)
        folder.mkdir()
        records = [
            {"step": 10 * (index + 1), "eval/return": value, "progress/seconds": index}
            for index, value in enumerate(returns)
        ]
        (folder / "metrics.jsonl").write_text("\n".join(map(json.dumps, records)))
        summary = {
            "steps": 30,
            "updates": 3,
            "seconds": 2,
            "ms_per_update": 5,
            "open_loop_error": [0.1, 0.2],
            "gate_open": [0, 0.1],
        }
        (folder / "summary.json").write_text(
            json.dumps(summary | {"evaluation": {"returns": returns[-1:], "lengths": [1], "cut_off": 0}})
        )


def test_report_gives_worked_figures_and_a_plain_verdict():
    write_study(
        lambda cell: [cell.seed, cell.seed + 30 * (cell.settings["horizon"] == 15), 60],
        {"horizon": [15, 3, 50]},
        8,
        solved=30,
    )
    comparison = steadydream.report("study")
    gain = "its return over training is 10 higher (corrected p = 0.023)."
    assert comparison.verdict == [
        f"With horizon 15 the agent learns better than with 3: {gain}",
        f"With horizon 15 the agent learns better than with 50: {gain}",
        "There is no clear difference between horizon 3 and 50.",
    ]
    measured = [
        (row["horizon"], row["area_under_curve"], row["final_return"], row["steps_to_solve"]) for row in read_rows()
    ]
    assert measured[:3] == [("3", "20.0", "60.0", "30"), ("15", "30.0", "60.0", "20"), ("50", "20.0", "60.0", "30")]
    page = Path("study/report.html").read_text()
    assert comparison.verdict[0] in page
    assert page.count('src="data:image/png') == page.count("src=") == len(list(Path("study").glob("*.png"))) == 3


def test_users_text_stays_text_and_gets_its_own_folder():
    write_study(lambda cell: [1, 2, 3], {"horizon": [3], "env_kwargs.label": [HOSTILE, "a b", "a_b", "A_B"]}, 1)
    assert "No difference could have shown" in steadydream.report("study").verdict[-1]
    page = Path("study/report.html").read_text()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page
    assert read_rows()[0]["env_kwargs.label"] == f"'{HOSTILE}"
    assert len({row["folder"].lower() for row in read_rows()}) == 4


def test_failed_runs_are_named_and_the_others_finish(capsys):
    words = "compare toy_envs:Counter-v0 --horizons 2 --vary env_kwargs.fault crash raise none"
    assert main([*words.split(), *STUDY[5:]]) == 1
    output = capsys.readouterr()
    crashed, raised, fine = (row["status"] for row in read_rows())
    assert ("process died" in crashed, "sensor is unplugged" in raised, fine) == (True, True, "finished")
    for text in (output.out, Path("study/report.html").read_text()):
        assert "fault=raise" in text
        assert "2 of 3 runs failed" in text
        assert "no clear difference between" not in text
    assert "too few seeds" in output.err
    assert main(["report", "study"]) == 1


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_study_skips_finished_runs_and_continues_the_others(signum):
    words = [*STUDY, "--steps", "1000", "--log.save_seconds", "0.2"]
    first, second = (Path(f"study/horizon={horizon}_core=gated_seed=0") for horizon in (2, 3))
    process = start(*words)
    wait_until(lambda: last_step(second) > 100 and (second / "checkpoint.previous.pt").exists(), process)
    process.send_signal(signum)
    process.communicate(timeout=60)
    assert process.returncode == (130 if signum == signal.SIGINT else -signum)
    kept = {path: path.stat().st_mtime_ns for path in [first / "checkpoint.pt", *(second / "replay").glob("*.pt")][:2]}
    assert not (second / "summary.json").exists()
    assert main(words) == 0
    assert [row["status"] for row in read_rows()] == ["finished"] * 2
    assert kept == {path: path.stat().st_mtime_ns for path in kept}


def test_a_study_matches_single_runs_may_grow_and_refuses_other_settings():
    def compare(**changes):
        chosen = {
            "horizons": [2],
            "seeds": 1,
            "config": "debug",
            "logdir": "study",
            "jobs": 1,
            "progress": False,
            "device": "cpu",
        }
        return steadydream.compare("CartPole-v1", **chosen | changes)

    compare()
    assert [row["status"] for row in compare(seeds=2).rows] == ["finished"] * 2
    quick_train(horizon=2, seed=1, device="cpu")
    assert same(weights("run"), weights("study/horizon=2_core=gated_seed=1"))
    for changes, named in [
        ({"steps": 300}, "steps is 200"),
        ({"horizons": [3]}, "has horizon 2"),
        ({"logdir": "run"}, "not empty"),
    ]:
        with pytest.raises(UsageError, match=named):
            compare(seeds=2, **changes)
    steadydream.resume("study/horizon=2_core=gated_seed=1", steps=220, progress=False)
    assert "steps is 220" in steadydream.report("study").problems["horizon=2_core=gated_seed=1"]
    with pytest.raises(UsageError, match="other settings"):
        compare(seeds=2)


def test_the_same_study_runs_through_submitit():
    assert main([*STUDY, "--slurm", "cluster=local", "timeout_min=5"]) == 0
    assert [row["status"] for row in read_rows()] == ["finished"] * 2


def test_workers_are_dealt_out_over_the_gpus(monkeypatch):
    plan = planned("CartPole-v1", "debug")
    for name, result in {"is_available": True, "device_count": 2, "mem_get_info": (10**11, 10**11)}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, result=result: result)
    monkeypatch.setattr(local.joblib, "cpu_count", lambda: 5)
    assert local.plan_workers([(plan.config, plan.spaces)], None) == ["cuda:0", "cuda:1", "cuda:0", "cuda:1", "cuda:0"]


def test_two_env_functions_never_share_a_study_and_one_continues_its_own(capsys):
    def compare(length, **options):
        return steadydream.compare(lambda: Counter(length), cores=["gru"], seeds=1, config="debug", steps=20, **options)

    short, long, again = (compare(length) for length in (2, 4, 2))
    assert short.logdir == again.logdir != long.logdir
    assert [Run.read(each.logdir / each.rows[0]["folder"]).evaluation.lengths[0] for each in (short, long)] == [2, 4]
    assert "only 5 of 10" in long.verdict[-1]
    assert capsys.readouterr().err.count("0 still to do, 1 at a time") == 1
    with pytest.raises(UsageError, match="env is 'function:lambda"):
        compare(4, logdir=short.logdir)


def test_several_envs_get_their_own_reports_and_an_aggregate(capsys):
    words = "compare CartPole-v1 Pendulum-v1 --vary model.lr 1e-3 1e-2 --seeds 1 --config debug --logdir study"
    assert main(words.split()) == 0
    assert "All envs" in capsys.readouterr().out
    rows = read_rows()
    assert [(row["env"], row["model.lr"]) for row in rows] == [
        (env, rate) for env in ("CartPole-v1", "Pendulum-v1") for rate in ("0.001", "0.01")
    ]
    assert all(Path("study", row["folder"], "summary.json").exists() for row in rows)
    assert 'href="./Pendulum-v1/report.html"' in Path("study/report.html").read_text()
    assert "By model.lr" in Path("study/Pendulum-v1/report.html").read_text()
    assert main(words.replace("Pendulum-v1", "Acrobot-v1").split()) == 2
    assert not Path("study/Acrobot-v1").exists()


def test_the_aggregate_weighs_envs_alike_whatever_their_units():
    Path("suite").mkdir()
    Suite(envs=["Big-v0", "Small-v0"]).write(Path("suite"))
    curves = {"Big-v0": ([0, 600, 3000], [0, 0, 3000]), "Small-v0": ([0, 0, 0], [1, 1, 1])}
    for env, by_core in curves.items():
        write_study(lambda cell, by_core=by_core: by_core[cell.levels[1]], {"core": ["gated", "gru"]}, 6, env=env)
        Path("study").rename(Path("suite", env))
    comparison = steadydream.report("suite")
    assert comparison.tables[0][-1] == ["All envs", "0.2 [0.2, 0.2]", "0.67 [0.67, 0.67]"]
    assert comparison.verdict[0] == (
        "All envs: With core gru the agent learns better than with gated: "
        "its normalised area is 0.4667 higher (corrected p = 0.031)."
    )
    assert comparison.verdict[1].startswith("Big-v0: With core gated the agent learns better")


def test_a_changed_module_gets_a_new_study_or_a_warning():
    def compare(length, *flags):
        Path("mine.py").write_text(
            f"import gymnasium, toy_envs\nclass Mine(toy_envs.Counter):\n    size = {length}\n"
            "gymnasium.register('Mine-v0', Mine)"
        )
        words = "compare mine:Mine-v0 --cores gru --seeds 1 --config debug --steps 20"
        return start(*words.split(), *flags).communicate()[1]

    assert "1 still to do" in compare(2)
    [folder] = Path("runs").iterdir()
    assert "1 still to do" in compare(40)
    assert "of mine:Mine-v0 have changed" in compare(40, "--logdir", folder)


def test_arms_with_and_without_masks_share_a_study():
    vary = {"env_kwargs.where": ["step", "info"]}
    assert not steadydream.compare(Shop, vary=vary, seeds=1, config="debug", steps=20, progress=False).problems


def test_a_function_that_reads_its_arguments_from_a_file_gets_a_new_study_when_they_change():
    path, folders = Path("length").resolve(), set()
    for length in "24":
        path.write_text(length)
        options = {"cores": ["gru"], "seeds": 1, "config": "debug", "steps": 20, "progress": False}
        folders.add(steadydream.compare(lambda: Counter(int(path.read_text())), **options).logdir)
    assert len(folders) == 2


def test_without_a_threshold_nothing_is_solved_and_one_configuration_is_a_study():
    write_study(lambda cell: [1, 2, 3 + cell.seed], {}, 5)
    comparison = steadydream.report("study")
    assert [row["steps_to_solve"] for row in comparison.rows] == [None] * 5
    assert "solve" not in str(comparison)
    assert comparison.tables[0][1][-2].startswith("5 [")  # the final score, with its interval
    assert main(["compare", "CartPole-v1", *STUDY[5:], "--steps", "10", "--solved", "1", "--logdir", "single"]) == 0
    assert read_rows("single")[0]["steps_to_solve"] == ""  # it has made no update


@pytest.mark.parametrize(
    ("name", "values"), [("model.latent", ["typed", "gaussian"]), ("env_kwargs.size", [2, 9]), ("core", ["gru"])]
)
def test_each_arm_has_the_settings_that_train_gives_it(name, values):
    def make_env(size=2):
        return Sampler(gym.spaces.Box(-1, 1, (size,)), gym.spaces.Box(-1, 1, (1,)))

    fixed = {"steps": 50, "eval.every": 5, "log.media": False}
    cells = study._plan(identify(make_env), None, fixed, {name: values}, 1, None).design.cells()
    assert [cell.config() for cell in cells] == [planned(make_env, **fixed, **{name: each}).config for each in values]
