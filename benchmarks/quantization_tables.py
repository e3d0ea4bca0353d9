"""The results of quantizing, as the tables of docs/quantization-benchmarks.md."""

from typing import Any

from tables import DOCS, table, write_section

Result = dict[str, Any]


def write_tables(results: dict[str, Result]) -> None:
    page = DOCS / "quantization-benchmarks.md"
    write_section(page, "cases", _cases({name: it for name, it in results.items() if "final" in it}))
    for name, lay_out in (("images", _images), ("language", _language)):
        if name in results:
            write_section(page, name, lay_out(results[name]))


def _quality(quality: Result | None) -> str:
    if quality is None:
        return "no time"
    if quality["unit"] == "percent":
        return f"{quality['drop']:+.1f}%"
    return "{:.2f} / {:.1f} / {:.4f}".format(quality["drop"], *quality["closeness"].values())


def _cases(results: dict[str, Result]) -> str:
    lines = [
        [
            f"`{name}`" + ", one core" * ("--threads 1" in it["options"]),
            *(
                f"**{_quality(it[key])}**" if it[key] == it["final"] else _quality(it[key])
                for key in ("calibrated", "retrained")
            ),
            f"{it['speedup']:.1f}x",
            *(f"{it[key]:.1f}" for key in ("megabytes", "minutes", "peak_gb")),
        ]
        for name, it in results.items()
    ]
    return table(["Case", "Calibrated", "Retrained", "Against float, batch 1", "MB", "Minutes", "Peak GB"], lines)


def _images(result: Result) -> str:
    lines = [
        [
            tool,
            f"{it['accuracy']:.1f}",
            *"{:.1f} {:.4f}".format(*it["closeness"].values()).split(),
            f"{1000 / it['speeds'][0]['rows_per_second']:.2f}",
            f"{it['speeds'][1]['rows_per_second']:.0f}",
            f"{it['megabytes']:.1f}",
        ]
        for tool, it in result["models"].items()
    ]
    columns = ["", "Accuracy", "Agreement", "KL", "Batch 1, ms", "Batch 32, images/s", "MB"]
    return f"Measured on {result['machine']}.\n\n{table(columns, lines)}"


def _language(results: dict[str, Result]) -> str:
    base = results["ORT float"]["perplexities"]
    lines = [
        [
            tool,
            *(
                f"{value:.2f}" + (f" ({value / base[text] - 1:+.1%})" if tool != "ORT float" else "")
                for text, value in it["perplexities"].items()
            ),
            f"{it['token_ms']:.1f}" if "token_ms" in it else "",
            f"{it['megabytes']:.1f}",
        ]
        for tool, it in results.items()
    ]
    return table(["", *base, "A token, ms", "MB"], lines)
