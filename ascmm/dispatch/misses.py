"""`ascmm.log_misses`: the shapes that the table had no current winner for, as a file to tune."""

import fcntl
import logging
import os
import threading
from collections import Counter
from contextlib import AbstractContextManager
from pathlib import Path

from ascmm.db.files import refuse_to_replace
from ascmm.errors import AscmmError
from ascmm.lookup.neighbours import top_of_range
from ascmm.problems import Problem, Shape
from ascmm.shapes.plain_csv import text_to_append

log = logging.getLogger(__name__)

FLUSH_EVERY_S = 0.1  # a server may be killed at any time


class MissLog(AbstractContextManager["MissLog"]):
    """Counts in memory, and appends from a thread of its own, so that no call waits for the disk."""

    _writer: threading.Thread | None

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).absolute()
        self._start_afresh()

    def note(self, problem: Problem, in_graph: bool = False) -> None:
        """The first M seen stands for its range. A graph's M is listed as it is: there are few, and they recur."""
        with self._lock:
            first_of_range = self._first_of_range.setdefault(top_of_range(problem), problem)
            listed = problem if in_graph else first_of_range
            self._pending[listed] += 1
            self._is_due |= self._pending[listed] >= self._written[listed]
            if self._writer is None:
                self._writer = threading.Thread(target=self._keep_writing, name="ascmm-misses", daemon=False)
                self._writer.start()

    def flush(self, everything: bool = True) -> None:
        """Append the counts that are not in the file yet; or only those that would double a shape's."""
        with self._flushing:
            with self._lock:
                due = {key: n for key, n in self._pending.items() if everything or n >= self._written[key]}
                self._pending.subtract(due)
                self._written.update(due)
                self._is_due = False
            if shapes := [Shape(problem, count=n) for problem, n in due.items() if n]:
                self._append(shapes)

    def close(self) -> None:
        global current
        if current is self:
            current = None
        self._closed = True
        self.flush()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _start_afresh(self) -> None:
        self._lock, self._flushing = threading.Lock(), threading.Lock()
        self._pending: Counter[Problem] = Counter()
        self._written: Counter[Problem] = Counter()
        self._first_of_range: dict[Problem, Problem] = {}
        self._writer = None
        self._is_due = self._closed = False

    def _keep_writing(self) -> None:
        # Waiting on the main thread also sees the end of a multiprocessing child, which runs no atexit hook.
        main = threading.main_thread()
        while main.is_alive() and not self._closed:
            main.join(FLUSH_EVERY_S)
            if self._is_due:
                self.flush(everything=False)  # so the file grows with the logarithm of the calls
        self.flush()

    def _append(self, shapes: list[Shape]) -> None:
        try:
            refuse_to_replace(self.path)
            with self.path.open("a+b", buffering=0) as file:
                fcntl.lockf(file, fcntl.LOCK_EX)  # a forked child would inherit a `flock`, and hold it for ever
                file.seek(0)
                rows = text_to_append(shapes, first_line=file.readline(1000).decode(errors="replace")).encode()
                size = file.seek(0, os.SEEK_END)
                if file.write(rows) < len(rows):  # half a row would read as another shape
                    file.truncate(size)
                    log.warning("%s: cannot log misses: the disk is full", self.path)
        except OSError as error:
            log.warning("%s: cannot log misses: %s", self.path, error.strerror)
        except AscmmError as error:
            log.warning("Cannot log misses to %s", error)


current = MissLog(os.environ["ASCMM_MISSES"]) if os.environ.get("ASCMM_MISSES") else None
os.register_at_fork(after_in_child=lambda: current._start_afresh() if current else None)  # not the parent's counts


def log_misses(path: Path | str) -> MissLog:
    """Append the dispatcher's misses to a CSV file, which any number of processes may share.

    It goes on until the process ends, `close()` is called or, in a `with` statement, the block ends.
    """
    global current
    if current:
        current.close()
    current = MissLog(path)
    return current


def flush() -> None:
    """Write all the counts now. A server may be killed at any time."""
    if open_log := current:
        open_log.flush()
