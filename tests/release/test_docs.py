"""The examples in the docs, run on small stand-ins for the models and files that they name."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import models
import numpy as np
import optuna
import pandas as pd
import pytest
import torch
import transformers
import typer
from PIL import Image
from playwright.sync_api import sync_playwright

import paring
from paring.cli.app import app
from paring.options import Options

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
SECONDS = 2
PROGRAM = "import sys; rate = float(sys.argv[sys.argv.index('--rate') + 1]); print(f'loss={rate} accuracy={1 - rate}')"


def examples(page):
    """Blocks of Python, and the words of each command of Paring's. Ray's are left to the tests that have a cluster."""
    for language, text in re.findall(r"```(sh|python)\n(.*?)```", PAGES[page].read_text(), re.DOTALL):
        commands = (shlex.split(line, comments=True) for line in text.replace("\\\n", "").splitlines())
        if language == "python":
            yield text
        else:
            yield from (it for it in commands if it[:1] in (["paring"], ["torchrun"]) and "--ray" not in it)


@pytest.fixture(scope="module")
def files(tmp_path_factory, classifier_folder, review_files):
    folder, generator = tmp_path_factory.mktemp("files"), np.random.default_rng(0)
    for name in ("my-model", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"):
        shutil.copytree(classifier_folder, folder / name)
    for name, rows in (("train", 400), ("dev", 200), ("new", 5)):
        pd.read_csv(review_files[name != "train"]).head(rows).to_csv(folder / f"{name}.csv", index=False)
    (folder / "text.txt").write_text("\n".join(models.reviews(300)[0]))
    for part in (models.language_model("llama"), models.language_tokenizer()):
        part.save_pretrained(folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 128}
    pictures = {
        "microsoft/resnet-50": transformers.ResNetConfig(embedding_size=16, hidden_sizes=[64], depths=[1]),
        "google/vit-base-patch16-224": transformers.ViTConfig(**sizes, image_size=32),
    }
    for name, config in pictures.items():
        transformers.AutoModelForImageClassification.from_config(config).save_pretrained(folder / name)
        transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(folder / name)
    (folder / "photos").mkdir()
    for number in range(90):
        Image.fromarray(generator.integers(256, size=(32, 32, 3), dtype=np.uint8)).save(folder / f"photos/{number}.png")
    rows = pd.DataFrame(generator.normal(size=(40, 3)).round(2), columns=["age", "<script>x</script>", "spend"])
    rows["churned"] = pd.Series(np.where(rows.age > 0, "yes", "no"))[:20]
    for name in ("customers", "new-customers", "later-customers"):
        rows.to_csv(folder / f"{name}.csv", index=False)
    (folder / "space.toml").write_text(re.search(r"```toml\n(.*?)```", PAGES["tune.md"].read_text(), re.DOTALL)[1])
    (folder / "train.py").write_text(PROGRAM)
    return folder


def given_names():
    """What the examples take the reader to have."""
    rows = pd.read_csv("customers.csv")
    features = rows.drop(columns=["churned", "spend"]).assign(customer=np.arange(40) // 2)
    return {
        "paring": paring,
        "study": optuna.create_study(),
        "objective": lambda trial: round(trial.suggest_float("x", 0, 1)),
        "validation_loss": lambda rate, layers: layers,
        "customers": np.arange(20) // 2,
        "MyModule": lambda: models.perceptron(4, 32, 2),
        **{"X": features[:20], "y": rows.churned[:20], "spend": rows.spend[:20], "U": features, "X_new": features},
    }


def run_page(page, names):
    for example in examples(page):
        if isinstance(example, str):
            exec(example, names)
        elif example[0] == "torchrun":
            launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            words = [f"{5 * SECONDS}s" if word == "20m" else word for word in example[1:]]
            subprocess.run(launch + words, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True, timeout=300)
            assert paring.load(example[-1]).manifest.report["method"] == "distill"
        else:
            words = example[1 : example.index(">") if ">" in example else None]
            words[1:1] = ["--max-trials=30"] * (words[0] == "tune")
            # In so little time, a budget or a gain in speed may be out of reach.
            assert app([sys.executable if it == "python" else it for it in words], standalone_mode=False) in (None, 3)


@pytest.fixture(scope="module", autouse=True)
def _brief():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Options, "seconds", SECONDS)
        patch.setattr("paring.serve.timing.MOST_SECONDS", 0.0)
        yield


@pytest.fixture(scope="module")
def after_the_readme(files, tmp_path_factory):
    folder = shutil.copytree(files, tmp_path_factory.mktemp("readme") / "work")
    with chdir(folder):
        run_page("README.md", {})
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page)) and page != "README.md"])
def test_the_examples_of_a_page_run(page, files, after_the_readme, tmp_path):
    with chdir(shutil.copytree(after_the_readme if page == "output.md" else files, tmp_path / "work")):
        names = given_names()
        if page == "output.md":
            paring.quantize(names["MyModule"](), torch.randn(200, 4), effort="none").save("own")
        run_page(page, names)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_each_kind_of_report_shows_in_a_narrow_browser_without_errors_or_requests(after_the_readme):
    reports, trouble = sorted(after_the_readme.glob("*/report.html")), []
    assert len(reports) == 6
    with sync_playwright() as driver:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
        page = browser.new_page(viewport={"width": 360, "height": 740})
        for event in ("console", "pageerror", "request"):
            page.on(event, lambda it: trouble.append(getattr(it, "url", it)))
        for report in reports:
            page.goto(report.as_uri())
            assert page.inner_text("h1")
            assert page.evaluate("document.documentElement.scrollWidth") == 360
            assert page.evaluate("[...document.images].every(it => it.naturalWidth) && !document.scripts.length")
    assert [it for it in trouble if not str(it).startswith("data:")] == [report.as_uri() for report in reports]


def test_every_command_option_and_python_name_is_documented():
    manual = "".join(path.read_text() for path in PAGES.values())
    commands = [("paring", typer.main.get_command(app))]
    for name, command in commands:
        commands += [(f"{name} {part}", it) for part, it in getattr(command, "commands", {}).items()]
        assert name in PAGES["reference.md"].read_text()
        for option in (it for it in command.params if it.opts[0].startswith("-")):
            assert any(spelling in manual for spelling in (*option.opts, *option.secondary_opts)), option.opts
    assert [name for name in paring.__all__ if f"paring.{name}" not in PAGES["reference.md"].read_text()] == []


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.is_file()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert anchor in ["", *(re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings)]
