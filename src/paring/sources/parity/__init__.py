"""The parity check: a few raw rows go through the source's own code, and through Paring's float path.

Every later comparison has Paring's reading of the model on both sides, so only this one can find a misreading.
"""

import warnings

import torch

from paring.data.rows import Rows
from paring.ir.network import Network
from paring.serve.encoding import Encoder
from paring.serve.prompts import PromptEncoder
from paring.sources.parity.generated import check_generated
from paring.sources.parity.outputs import check_outputs
from paring.sources.source import Source
from paring.tasks.task import Task


@torch.no_grad()
def check_parity(source: Source, task: Task, encoder: Encoder, network: Network, rows: Rows) -> None:
    """Raises an `InputError` if they differ. A model of Paring's own making has nothing to be compared with."""
    if source.reference is None:
        return
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")  # the libraries' advice is about calls that the user didn't make
        if isinstance(encoder, PromptEncoder):
            check_generated(source, encoder, network, rows)
        else:
            check_outputs(source, task, encoder, network, rows)
