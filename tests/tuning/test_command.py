import json
import sys
from pathlib import Path

import pytest

import paring
from paring.tuning.command import Command
from paring.tuning.metric_lines import read_metrics
from paring.tuning.space_file import read_space

SPACE = """
[momentum]
low = 0.0
high = 0.99
when = { optimizer = "sgd" }

[rate]
low = 1e-6
high = 1
log = true

[optimizer]
choices = ["adam", "sgd"]

[shift]
low = -3
high = 3
"""
TRAIN = """
import argparse, math, sys
parser = argparse.ArgumentParser()
for name, kind in ("rate", float), ("optimizer", str), ("momentum", float), ("shift", int):
    parser.add_argument("--" + name, type=kind)
args = parser.parse_args()
assert (args.momentum is None) == (args.optimizer == "adam")
print("epoch 1: accuracy=0.01")
print(f"Accuracy: {1 - abs(math.log10(args.rate) + 3) / 10 - args.shift ** 2 / 100}, loss: 5")
print("accuracy=7", file=sys.stderr)
"""


@pytest.fixture
def space(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def write(text=SPACE):
        Path("space.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Path("space.toml")

    return write


def test_a_program_is_tuned_with_a_log_for_each_trial_and_a_report(command, space):
    arguments = ["tune", "--space", space(), "--metric", "accuracy", "--direction", "maximize", "--max-trials", 45]
    arguments += ["--min-gain", 0, "--workers", 2]
    status, text, _ = command(*arguments, "--", sys.executable, "-c", TRAIN)
    assert status == 0
    assert "Stopped after 45 of 45 trials" in text
    assert len(list(Path("paring-study/logs").iterdir())) == 45
    assert "accuracy=7" in Path("paring-study/logs/0.log").read_text()
    page = Path("paring-study/report.html").read_text()
    assert page.count("data:image/svg") == 2
    assert all(words in page for words in ("All 45 trials", "were skipped", "have been tested", "mattered"))
    again = json.loads(command(*arguments, "--json", "--", sys.executable, "-c", TRAIN)[1])
    assert (again["trials"], again["best_value"]) == (45, pytest.approx(1, abs=0.05))
    status, _, error = command(*arguments, "--", sys.executable, "-c", TRAIN + "#")
    assert (status, "another command" in error) == (2, True)


def test_values_reach_the_program_and_the_page_as_text(command, space):
    text = "<script>a b; $(touch pwned) {other} 'q"
    program = f"import sys; assert sys.argv[1:] == ['--name', {text!r}]; print(1)"
    status, *_ = command("tune", "--space", space(f"name = [{json.dumps(text)}]"), "--", sys.executable, "-c", program)
    assert status == 0
    assert not Path("pwned").exists()
    assert "&lt;script&gt;a b" in Path("paring-study/report.html").read_text()


def test_values_fill_their_places_and_an_unused_one_takes_its_option_along(space):
    arguments = ["run", "--m", "{momentum}", "m={momentum}", "-r={rate}", "out/{trial}", "{x}"]
    command = Command(arguments, read_space(space()), ["score"], Path())
    assert command.filled({"rate": 1e-5, "optimizer": "adam", "shift": -1}, 7) == (
        ["run", "-r=0.00001", "out/7", "{x}", "--optimizer", "adam", "--shift", "-1"]
    )


@pytest.mark.parametrize(
    ("program", "message", "runs"),
    [
        (["sh", "-c", "echo done"], "printed no score; its last line was 'done'", 1),
        (["sh", "-c", "echo loss=1 f1=2"], "It printed loss, f1: choose one", 1),
        (["sh", "-c", "echo no such file >&2; exit 4"], "status 4; its last line was 'no such file'", 8),
        (["no-such-program"], "isn't found", 0),
        (["echo", "--set", "m={momentum}", "1"], "Join the two as --set=m={momentum}", 0),
    ],
)
def test_a_command_that_gives_no_score_is_reported_at_once(command, space, program, message, runs):
    status, _, error = command("tune", "--space", space(), "--", *program)
    assert (status, error.count("\n"), len(list(Path().glob("*/logs/*")))) == (2, 1, runs)
    assert message in error


def test_a_folder_that_holds_something_else_is_left_alone(command, space):
    status, _, error = command("tune", "--space", space(), "-o", ".", "--", "echo", "1")
    assert (status, "something that isn't a study" in error) == (2, True)
    assert [path.name for path in Path().iterdir()] == ["space.toml"]


@pytest.mark.parametrize(
    ("printed", "wanted", "expected"),
    [
        ("step 1\r\n-2.5E-3\r\n\r\n", ["score"], {"score": -0.0025}),
        ("loss: 3\nloss: 0.25.", ["score"], {"loss": 0.25}),
        ('{"val/loss": 1e-2, "loss": 4, "ms": 7}', ["val/loss", "ms"], {"val/loss": 0.01, "ms": 7}),
        ("val_loss=2 loss=1\ntrain_loss=3", ["loss"], {"loss": 1}),
        ("\x1b[32mLoss\x1b[0m = 93%\nloss: information", ["loss", "seconds"], {"loss": 93}),
        ("accuracy: 0.5\naccuracy: tensor(0.93)", ["accuracy"], {"accuracy": 0.93}),
        ("a=1 b=1\na: tensor([0.5], device='cuda:0') b: np.float64(2e-3)", ["a", "b"], {"a": 0.5, "b": 0.002}),
        ('a=1\n{"a": "0.5"}', ["a"], {"a": 0.5}),
        ("1\ntensor(0.25)", ["score"], {"score": 0.25}),
        ("val loss: 0.52 train loss: 0.03", ["val loss", "train_loss"], {"val loss": 0.52, "train_loss": 0.03}),
        ("loss: 0.5 (best loss: 0.4)", ["loss"], {"loss": 0.5}),
        ("initial loss: 3\nfinal loss: 1", ["loss"], {"loss": 1}),
    ],
)
def test_metrics_are_read_as_programs_print_them(printed, wanted, expected):
    assert read_metrics(printed, wanted) == expected


@pytest.mark.parametrize("printed", ["", "loss: 0,93", "0,93", "loss: 3/10", "loss: 12:30", "loss=1\nseconds=9"])
def test_what_only_looks_like_a_score_is_not_taken_for_one(printed):
    with pytest.raises(paring.InputError, match="printed no score"):
        read_metrics(printed, ["score"])


@pytest.mark.parametrize("wanted", ["loss", "score"])
@pytest.mark.parametrize(
    "printed",
    [
        "val loss: 0.52 train loss: 0.03",
        "[val] loss=0.52\n[train] loss=0.03",
        "source loss=1, target loss=2",
        '{"val": {"loss": 0.52}, "train": {"loss": 0.03}}',
    ],
)
def test_two_metrics_with_one_last_word_must_be_told_apart(printed, wanted):
    with pytest.raises(paring.InputError, match="more than one loss"):
        read_metrics(printed, [wanted])


@pytest.mark.parametrize("last", ["0,93", "1_000", "None", "[0.3, 0.2]", "tensor([1., 2.])", "<tf.Tensor: numpy=0.2>"])
def test_an_earlier_value_does_not_stand_in_for_one_that_cannot_be_read(last):
    with pytest.raises(paring.InputError, match="no loss that can be read"):
        read_metrics(f"loss: 5\nloss: {last}", ["loss"])


def test_a_space_file_saved_on_windows_reads_the_same(space):
    clean = read_space(space())
    assert [(it.name, it.type) for it in clean] == (
        [("rate", "float"), ("optimizer", "categorical"), ("shift", "int"), ("momentum", "float")]
    )
    assert read_space(space(SPACE.replace("low", "Low").replace("\n", "\r\n").encode("utf-8-sig"))) == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no parameters"),
        ("a = { low = 1, ", "isn't TOML"),
        ("a = [1, 2]".encode("utf-16"), "UTF-8"),
        ("a = 3", "list of choices"),
        ("a = { min = 1, max = 2 }", "unknown key 'min'"),
        ("a = { low = 1 }", "needs low and high"),
        ("a = { low = 3, high = 2 }", "low above its high"),
        ("a = { low = 0, high = 1 }", "Give its type"),
        ("a = { low = '1', high = 2 }", "needs numbers"),
        ("a = { low = 0, high = 5, log = true }", "low above 0"),
        ("a = { type = 'int', low = 0.5, high = 5 }", "is an int"),
        ("a = []", "list of choices"),
        ("a = ['x', 'x']", "twice"),
        ("a = { choices = [1], when = { a = 1 } }", "circle"),
        ("a = ['x']\nb = { choices = [1], when = { a = 'X' } }", "never is"),
        pytest.param("a = " + "[" * 5000 + "]" * 5000, "nested too deeply", id="nested"),
        ("a = { low = -1e308, high = 1e308 }", "within 1e"),
        ("a = { low = 0, high = 9223372036854775807 }", "steps of 0"),
        ("a = { low = 0.0, high = 1.0, step = 2.0 }", "larger than its range"),
        ("a = { low = 1, LOW = 2, high = 3 }", "key twice"),
        ('a = ["\\u0000"]', "list of choices"),
    ],
)
def test_a_malformed_space_file_names_its_cause(space, text, message):
    with pytest.raises(paring.InputError, match=message):
        read_space(space(text))
