"""Box plots of scores, in groups."""

from dataclasses import dataclass

from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False)
class BoxPlot:
    title: str
    axis_title: str
    groups: dict[str, list[float]]

    def draw(self, axes: Axes) -> None:
        axes.boxplot(list(self.groups.values()), tick_labels=list(self.groups), medianprops={"color": "C0"})
        axes.set(title=self.title, xlabel=self.axis_title)
        axes.grid(axis="y", color="0.9")
