"""Memory and time against length, from the record of the case `lengths`."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

_FORMATS = (".png", ".svg", ".pdf")


def check(path: Path) -> None:
    if path.suffix not in _FORMATS:
        raise ValueError(f"--plot cannot tell the format of {path}. End its name with one of {', '.join(_FORMATS)}.")
    if not find_spec("matplotlib"):
        raise ValueError("--plot needs matplotlib, which is not installed. Run scripts/setup.sh dev.")


def draw(record: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    tables = {int(title.split()[0]): rows for title, rows in record.get("tables", {}).items()}
    if not tables:
        raise ValueError("lengths ended before it had any figures, so there is nothing to draw. Run it again.")
    figure = Figure((10, 4.4), layout="constrained")
    memory, time = figure.subplots(1, 2)
    shortest = tables[min(tables)]
    # A CPU's times say more about the machine than about the code.
    on_cpu = record["machine"]["device"] == "cpu"
    unit = min(row["ms"]["median"] for row in shortest.values()) if on_cpu else 1
    for name in shortest:
        points = {tokens: rows[name] for tokens, rows in tables.items() if name in rows}
        is_ours, stops = name.startswith("seqshard"), len(points) < len(tables)
        style = {"linestyle": "-" if is_ours else "--", "marker": "o" if is_ours else "s", "markersize": 4}
        label = f"{name} (runs no longer row)" if stops else name
        memory.plot([*points], [row["MiB"] for row in points.values()], label=label, **style)
        time.plot([*points], [row["ms"]["median"] / unit for row in points.values()], **style)
    timed = "Time of a step, over the fastest at the shortest length" if on_cpu else "Time of a step, ms"
    for axes, title in ((memory, "A rank's peak beyond weights and gradients, MiB"), (time, timed)):
        axes.set(xscale="log", yscale="log", xlabel="Tokens in one document")
        axes.set_title(title, fontsize="medium")
        axes.set_xticks([*tables], [f"{tokens:,}" for tokens in tables])
        axes.yaxis.get_major_locator().set_params(subs=(1, 2, 5))
        axes.yaxis.set_major_formatter("{x:,g}")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    heading = "{ranks} × {name}, {dtype}: a Llama of {layers} layers at width {hidden:,}, with checkpointing"
    figure.suptitle(heading.format(**record["machine"] | record["settings"]))
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)
