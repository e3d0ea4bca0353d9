"""Each command as a plan."""

from paring.moe.as_asked import Splitter
from paring.options import CompressOptions, DistillOptions, ExpertOptions, QuantizeOptions
from paring.passes.job import Job
from paring.passes.run import Pass, Run
from paring.pipeline.compress import Compression
from paring.pipeline.plan import Plan
from paring.pruning.as_asked import Distiller
from paring.quantization.as_asked import AsAsked
from paring.report.measurements import Report
from paring.serve.recipe import Recipe


def plan_for(run: Run, student: Job | None, recipe: Recipe | None) -> Plan:
    """`student` is the job of one that isn't cut out of the original, and `recipe` one to repeat."""
    match options := run.job.options:
        case CompressOptions():
            return Compression(run, options, recipe).plan()
        case DistillOptions():
            return Plan([Pass(Distiller(run, student, options).distill)], "Keep more, or allow more time.")
        case QuantizeOptions():
            passes = [Pass(AsAsked(run, options).quantize)]
            return Plan(passes, "Allow more bits or more time.", keeps_cascade=True, test_passes=lambda: 2.0)
        case ExpertOptions():
            return Plan(
                [Pass(Splitter(run, options).split)],
                "Raise --active, or refine longer.",
                keeps_cascade=True,
                test_passes=lambda: 2.0,
                remarks=_gain_of_the_experts,
            )
    raise TypeError(f"{type(options).__name__} belongs to no command.")


def _gain_of_the_experts(report: Report) -> list[str]:
    dense, mixture = (candidate.speeds[0].mean_ms for candidate in report.candidates)
    return [f"Against the dense model with the same exact savings, the experts give {dense / mixture:.2f}x."]
