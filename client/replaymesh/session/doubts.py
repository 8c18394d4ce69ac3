"""A writer's doubts: input that a right program can give, and that is more often a mistake.

The write queue and its reader note them as they meet them. They become warnings before the steps
are queued, so an `add` whose warning is raised as an error has stored nothing.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from typing import Any

import numpy as np

from replaymesh.model import _store
from replaymesh.model.errors import InvalidInput
from replaymesh.model.jpeg_encoding import EncodedFrames
from replaymesh.model.layout import TableLayout
from replaymesh.model.leading_axes import doubt_about_tuples
from replaymesh.model.outline import Outline
from replaymesh.model.paths import dotted
from replaymesh.model.steps import StepReader
from replaymesh.model.tensors import is_tensor
from replaymesh.session.notices import Cause, Notices

_CAUSES = {
    "unseen_end": Cause.UNSEEN_END,
    "jump": Cause.UNSEEN_END,
    "other_end": Cause.OTHER_KIND_OF_END,
    "stale_mask": Cause.STALE_MASK,
}


def _note_rounding(noted: list[tuple[str, Any]], name: str, number: float) -> None:
    noted.append(("rounding", (name, number)))


def _memory_of(value: Any, leading_axes: int) -> tuple[object, ...] | None:
    """Equal for views of just the same elements. None unless it is an array or a list."""
    while leading_axes and isinstance(value, list) and value:
        value, leading_axes = value[0], leading_axes - 1
    if isinstance(value, np.ndarray):
        return (value.ctypes.data, value.shape, value.strides) if value.size else None
    if is_tensor(value):
        with contextlib.suppress(RuntimeError):  # sparse and nested tensors have no such layout
            return (value.data_ptr(), value.shape, value.stride()) if value.data_ptr() else None
    return (id(value),) if isinstance(value, list) and value else None


class Doubts:
    """Those of one write queue. Methods need the session's lock."""

    def __init__(self, layout: TableLayout, notices: Notices, frames: EncodedFrames) -> None:
        #: Each has a kind and its details. The queue takes no steps while there are any.
        self.noted: list[tuple[str, Any]] = []
        # The C++ reader holds this callback, and the cycle collector cannot see into C++.
        self.reader = StepReader(layout, functools.partial(_note_rounding, self.noted), frames)
        self._layout, self._notices, self._table = layout, notices, layout.roles.table
        #: The asyncio task that wrote last.
        self._task: weakref.ref[Any] | None = None
        self._is_pooled = False
        if (message := layout.marks.explain_unseen_next()) is not None:
            self._tell(Cause.UNSEEN_NEXT, message)

    def _tell(self, cause: Cause, message: str) -> None:
        self._notices.add(cause, self._table.name, message)

    def watch_tasks(self, queue: _store.WriteQueue, is_threads_own: bool) -> None:
        # The name that an event loop gives to the threads of its default executor.
        self._is_pooled = is_threads_own and threading.current_thread().name.startswith("asyncio_")
        queue.watch_context(True, self._is_pooled)

    def review(self, queue: _store.WriteQueue) -> None:
        while self.noted:
            kind, details = self.noted.pop(0)
            if kind == "rounding":
                self._tell_rounding(*details)
                self.reader.allow_rounding()
                queue.allow_rounding()
            elif kind != "context":
                self._tell(_CAUSES[kind], self._layout.marks.explain(kind, details))
            elif (message := self._doubt_about_task(queue)) is not None:
                self._tell(Cause.MIXED_STREAMS, message)
                queue.watch_context(False, False)

    def review_first_step(self, outline: Outline, first_axis: int) -> None:
        for path, message in doubt_about_tuples(outline, first_axis):
            if not any(key.startswith(f"{dotted(path)}.") for key in self._table.fields):
                self._tell(Cause.TUPLE_AS_FIELDS, message)

    def review_twins(self, step: Any, leading_axes: int) -> None:
        """One shared array among others that are not is no sign: it may be a constant goal."""
        roles = self._layout.roles
        twins = {field.path: twin for field in roles.schema.fields if (twin := roles.twin(field))}
        if not twins or not self._notices.is_new(Cause.SAME_AS_NEXT, self._table.name):
            return
        try:
            values = Outline(step, leading_axes, {*twins, *twins.values()}).values
        except InvalidInput:
            return  # The queue says what is wrong.
        shared = []
        for pair in twins.items():
            of_next, of_twin = (_memory_of(values.get(path), leading_axes) for path in pair)
            if of_next and of_twin:
                if of_next != of_twin:
                    return
                shared.append(pair)
        if shared:
            later, name = map(roles.schema.name_of, shared[0])
            self._tell(
                Cause.SAME_AS_NEXT,
                f"{name!r} and {later!r} are the same array in a step for table"
                f" {self._table.name!r}, so they are stored equal. If the environment overwrites"
                f" its observation in place, copy {name!r} before the environment's step",
            )

    def _tell_rounding(self, name: str, number: float) -> None:
        self._tell(
            Cause.ROUNDED,
            f"field {name!r} of table {self._table.name!r} is float32, as its first step implied,"
            f" which stores {number!r} as {float(np.float32(number))!r}. Declare it under fields"
            " with dtype: float64, or with dtype: float32 if that is precise enough",
        )

    def _doubt_about_task(self, queue: _store.WriteQueue) -> str | None:
        cure = "Write through buffer.aio, or give each task its own buffer.writer()"
        table = f"table {self._table.name!r}"
        if self._is_pooled and queue.in_episode():
            return (
                f"steps for {table} come through asyncio's thread pool, where each thread has a"
                f" stream of its own, so items can mix steps of different episodes. {cure}"
            )
        asyncio = sys.modules.get("asyncio")
        task = asyncio.current_task() if asyncio and asyncio._get_running_loop() else None
        last = None if self._task is None else self._task()
        self._task = None if task is None else weakref.ref(task)
        if task is None or last is None or last is task or last.done() or not queue.in_episode():
            return None
        return (
            f"several asyncio tasks write to one stream of {table} in the middle of an episode, so"
            f" its items mix their steps. {cure}"
        )
