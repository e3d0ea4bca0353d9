"""The serving install of the docs, put together from links to just those packages and what they need."""

import re
import shlex
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests/stored/format-1"


@pytest.fixture(scope="module")
def light(tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    listed = re.search(r"--no-deps .*\npip install (.*)", (ROOT / "docs/install.md").read_text())[1]
    names, seen = [Requirement(it).name for it in shlex.split(listed)], set()
    for name in names:
        if (package := distribution(name)).name not in seen:
            seen.add(package.name)
            needs = map(Requirement, package.requires or [])
            names += [it.name for it in needs if not it.marker or it.marker.evaluate({"extra": ""})]
            for top in {file.parts[0] for file in package.files} - {"..", *(it.name for it in site.iterdir())}:
                (site / top).symlink_to(package.locate_file(top))
    (site / "paring").symlink_to(ROOT / "src/paring")
    (site / "paring.egg-info").write_text(distribution("paring").read_text("METADATA"))
    (site / "rows.csv").write_text("text,label,spend,plan,joined\ngood1 word1,0,1,a,\nbad1 word2,1,2,b,\n")

    def run(*arguments):
        return subprocess.run([sys.executable, "-S", *arguments], cwd=site, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(("name", "header"), [("classifier", "label,score"), ("language", "text"), ("table", "label")])
def test_it_serves_a_folder(light, name, header):
    done = light("-m", "paring.cli", "predict", STORED / name, "--data", "rows.csv")
    assert done.stdout.startswith(header), done.stderr
    assert len(done.stdout.splitlines()) == 3


def test_it_evaluates_a_folder_and_has_no_torch(light):
    done = light("-m", "paring.cli", "evaluate", STORED / "classifier", "--data", "rows.csv")
    assert done.stdout.startswith("On 2 rows, accuracy"), done.stderr
    assert light("-c", "import torch").returncode


def test_any_other_job_names_the_command_that_installs_what_it_needs(light):
    done = light("-m", "paring.cli", "compress", "model", "--data", "rows.csv", "-o", "out")
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    for said in (done.stderr, light("-c", "import paring; paring.compress").stderr):
        assert re.search(r'Run: pip install .*"torch>=', said)
        assert "numpy" not in said.splitlines()[-1]
