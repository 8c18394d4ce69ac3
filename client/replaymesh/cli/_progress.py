"""The progress bar of the commands that move a table's data, on standard error."""

from __future__ import annotations

import sys
import time

from replaymesh.cli._text import counted

_BAR_WIDTH = 30
_REDRAW_SECONDS = 0.1
#: Where standard error is a log, each redrawing is a line.
_LOG_SECONDS = 5.0


class ProgressBar:
    def __init__(self, noun: str = "item", suffix: str = "") -> None:
        self._noun, self._suffix = noun, suffix
        self._is_line_open = False
        self.done = self._total = 0
        self._is_terminal = sys.stderr.isatty()
        self._drawn_at = time.monotonic()

    def __call__(self, done: int, total: int) -> None:
        self.done, self._total = done, max(done, total)
        pause = _REDRAW_SECONDS if self._is_terminal else _LOG_SECONDS
        if self._total and time.monotonic() - self._drawn_at >= pause:
            self._draw("" if self._is_terminal else "\n")

    def _draw(self, end: str) -> None:
        self._drawn_at, share = time.monotonic(), self.done / self._total
        bar = ("#" * int(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, ".")
        line = f"[{bar}] {share:4.0%}  {self.done:,} of {counted(self._total, self._noun)}"
        line, self._is_line_open = line + self._suffix, not end
        print("\r" * self._is_terminal + line, end=end, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._total:
            self._draw("\n")
        self._total = 0

    def abandon(self) -> None:
        """For work that has changed nothing, so that how far it came does not matter."""
        if not self._is_line_open:
            self._total = 0
