"""A progress bar over the chunks of a long run."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

lazy from tqdm import tqdm


def with_progress[Item](
    items: Iterable[Item],
    total: int | None,
    progress: bool | None,
    count: Callable[[Any], int] = len,
    unit: str = "fits",
) -> Iterator[Item]:
    """Show a bar with the rate: always, never, or by default once the run has taken two seconds."""
    with tqdm(
        total=total,
        unit=f" {unit}",
        unit_scale=(total or 0) > 9999,
        delay=0 if progress else 2,
        disable=progress is False,
        leave=bool(progress),
    ) as bar:
        for item in items:
            bar.update(count(item))
            yield item
