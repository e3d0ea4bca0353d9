"""The cases of the main benchmark, and their files. The rows that are reported never reach Paring."""

import gzip
import random
from dataclasses import dataclass
from pathlib import Path

from commands import DISTILBERT, HERE
from tables import data_folder

WORK = HERE / "work" / "files"
BY_AGREEMENT = ("--metric", "agreement")


@dataclass(frozen=True)
class Case:
    title: str
    data: str
    minutes: float  # on a plain CPU
    options: tuple[str, ...] = ()
    seed: int = 0


@dataclass(frozen=True)
class Files:
    model: str
    data: Path
    test: Path | None  # which chooses the candidate; if None, Paring holds rows out of the data
    reported: Path
    images: bool = False


CASES = {
    **{f"sst2-seed{seed}": Case("DistilBERT, SST-2", "sst2", 30, BY_AGREEMENT, seed) for seed in range(3)},
    "sst2-short": Case("The same", "sst2", 3, BY_AGREEMENT),
    "sst2-unlabelled": Case("The same, without labels", "sst2-texts", 30),
    "sst2-single": Case("The same, `--no-cascade`", "sst2", 30, (*BY_AGREEMENT, "--no-cascade")),
    "conll": Case("bert-base-NER, CoNLL-2003", "conll2003", 20),
    "agnews": Case("MiniLM, AG News", "agnews", 10),
    "banking77": Case("MiniLM, Banking77", "banking77", 10),
    "cifar10": Case("ResNet-18, CIFAR-10", "cifar10", 30),
}


def files_of(case: Case) -> Files:
    """What isn't there yet is made, teachers too."""
    text = data_folder() / "text"
    WORK.mkdir(parents=True, exist_ok=True)
    match case.data:
        case "sst2":
            return Files(DISTILBERT, text / "sst2/train.csv.gz", None, text / "sst2/dev.csv.gz")
        case "sst2-texts":
            if not (texts := WORK / "sst2-texts.csv").exists():
                import pandas as pd

                pd.read_csv(text / "sst2/train.csv.gz")[["sentence"]].to_csv(texts, index=False)
            return Files(DISTILBERT, texts, None, text / "sst2/dev.csv.gz")
        case "conll2003":
            return Files(
                "dslim/bert-base-NER", text / "conll2003/train.conll.gz", *halves(text / "conll2003/dev.conll.gz")
            )
        case "cifar10":
            teachers = HERE / "work" / "teachers"
            made = [teachers / name for name in ("cifar", "cifar-train.parquet", "cifar-dev.parquet")]
            if not all(map(Path.exists, made)):
                from teachers import cifar_file, cifar_teacher

                made = [cifar_teacher(), cifar_file("train"), cifar_file("dev")]
            return Files(str(made[0]), *made[1:], data_folder() / "images/cifar10/test.parquet", images=True)
    if not (teacher := HERE / "work" / "teachers" / case.data).exists():
        from text_teachers import text_teacher

        text_teacher(case.data)
    return Files(str(teacher), text / case.data / "train.csv.gz", *halves(text / case.data / "test.csv.gz"))


def halves(file: Path) -> list[Path]:
    """Two random halves of a CSV or CoNLL file."""
    suffix = file.suffixes[0]
    made = [WORK / f"{file.parent.name}-{half}{suffix}" for half in ("test", "reported")]
    if all(map(Path.exists, made)):
        return made
    if suffix == ".csv":
        import pandas as pd

        table = pd.read_csv(file).sample(frac=1, random_state=0)
        for start, half in enumerate(made):
            table[start::2].to_csv(half, index=False)
    else:
        sentences = gzip.decompress(file.read_bytes()).decode().strip().split("\n\n")
        random.Random(0).shuffle(sentences)
        for start, half in enumerate(made):
            half.write_text("\n\n".join(sentences[start::2]) + "\n")
    return made
