"""One vector for each image: the pooled output of a vision model without a head, such as DINOv2."""

from dataclasses import dataclass

from paring.tasks.embedding import Embedding
from paring.tasks.outputs import Outputs
from paring.tasks.task import Head

_POOLED = Outputs("tensor", ("pooler_output",))


@dataclass(frozen=True)
class ImageEmbedding(Embedding):
    name = "image-embedding"
    heads = (
        Head("image-embedder", "AutoModel", "Model$", needs_image_processor=True),
        Head("image-tower", "AutoModel", "VisionModelWithProjection$"),
    )
    outputs: Outputs | None = _POOLED
