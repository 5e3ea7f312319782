"""Draw speed.png from the tables of performance.md: a row for each heading, a dot for each job."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

DOCS_DIRECTORY = Path(__file__).parent
SPEED_UP_PATTERN = re.compile(r"\| \**([\d,.]+)x\** (?=\|)")
TICKS = [0.1, 0.25, 0.5, 1, 2, 4, 8, 16, 32]


def read_speed_ups() -> dict[str, np.ndarray]:
    markdown = (DOCS_DIRECTORY / "performance.md").read_text()
    sections = re.split(r"^#+ (.*)$", markdown, flags=re.MULTILINE)
    return {
        heading: np.array([float(ratio.replace(",", "")) for ratio in ratios])
        for heading, text in zip(sections[1::2], sections[2::2])
        if (ratios := SPEED_UP_PATTERN.findall(text))
    }


if __name__ == "__main__":
    ratios_by_heading = read_speed_ups()
    ax = plt.subplots(figsize=(8, 0.36 * len(ratios_by_heading) + 0.8), layout="constrained")[1]
    for row, ratios in enumerate(ratios_by_heading.values()):
        clipped_ratios = ratios.clip(max=TICKS[-1])
        ax.hlines(row, clipped_ratios.min(), clipped_ratios.max(), color="0.8", zorder=1)
        colours = np.where(ratios >= 1, "C0", "C3")
        ax.scatter(clipped_ratios, [row] * len(ratios), c=colours, alpha=0.75)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set(
        xscale="log",
        xlabel="times as fast as the fastest accurate peer; a dot is a figure in a table",
    )
    ax.set_xticks(TICKS, [*(f"{tick}x" for tick in TICKS[:-1]), f"{TICKS[-1]}x\nor more"])
    ax.set_yticks(range(len(ratios_by_heading)), ratios_by_heading)
    ax.minorticks_off()
    ax.grid(axis="x", color="0.92")
    ax.set_axisbelow(True)
    ax.invert_yaxis()
    ax.figure.savefig(DOCS_DIRECTORY / "speed.png", dpi=110)
