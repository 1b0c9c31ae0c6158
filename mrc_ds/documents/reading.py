"""Reads documents side by side. Whatever is wrong with one file costs that file alone."""

import json
import logging
import os
import subprocess
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from queue import SimpleQueue

from mrc_ds.data.offsets import is_blank
from mrc_ds.data.reading.repairs import MAX_PASSAGE_CHARACTERS, whole_characters
from mrc_ds.documents.document import Document, Unreadable, check_length, tidy
from mrc_ds.documents.folders import KINDS, Source, is_document
from mrc_ds.system.errors import Failure, UserError, first_line
from mrc_ds.system.extras import require_extra
from mrc_ds.system.text import decode, encoding_of

log = logging.getLogger(__name__)

READING = 2  # rises when the same file gives another text, so that what was made from the old one is made again
GIBIBYTES, SECONDS = 2.0, 60  # of memory and of processor time, for one PDF or Word file
_MOST_WORKERS = 8
_MOST_TEXT_BYTES = 4 * MAX_PASSAGE_CHARACTERS
_LIBRARIES = {"pdf": ("pypdfium2", "pdf_oxide"), "word": ("mammoth", "lxml", "roman")}


class _Worker:
    """It starts with its first file, and ends when we do."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def read(self, kind: str, path: Path) -> Document:
        if self._process is None:
            command = [sys.executable, "-P", "-m", "mrc_ds.documents.worker"]
            found_as_we_are = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OPENBLAS_NUM_THREADS": "1"}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            self._process = subprocess.Popen(command, env=os.environ | found_as_we_are, process_group=0, **pipes)  # type: ignore[call-overload]
        assert self._process and self._process.stdin and self._process.stdout
        self._process.stdin.write(json.dumps([kind, os.path.abspath(path), GIBIBYTES, SECONDS]).encode() + b"\n")
        self._process.stdin.flush()
        if not (reply := self._process.stdout.readline()):
            raise Failure(
                f"The process that reads documents has ended. Check that `import mrc_ds.documents.{kind}` works."
            )
        return Document(*json.loads(reply))

    def close(self) -> None:
        if self._process:
            os.killpg(self._process.pid, 9)  # with the fork that it may be waiting for
            self._process.wait()


def read_documents(sources: Iterable[Source], encoding: str | None = None) -> Iterator[tuple[Source, Document]]:
    """In order, and only a few ahead. A file that cannot be read has no text, and its caveat says why."""
    count = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    idle: SimpleQueue[_Worker] = SimpleQueue()

    def read(source: Source) -> tuple[Source, Document]:
        worker = idle.get()
        try:
            return source, _read(Path(source.path), encoding, worker)
        except Unreadable as problem:
            return source, Document("", caveat=whole_characters(str(problem)))
        finally:
            idle.put(worker)

    def done(work: Future[tuple[Source, Document]]) -> tuple[Source, Document]:
        source, document = work.result()
        if document.caveat:
            log.warning("%s: %s", source.name, document.caveat)
        return source, document

    with ExitStack() as stack:
        threads = ThreadPoolExecutor(count, "documents")
        for worker in [_Worker() for _ in range(count)]:
            idle.put(worker)
            stack.callback(worker.close)
        stack.callback(threads.shutdown, wait=False, cancel_futures=True)
        ahead: deque[Future[tuple[Source, Document]]] = deque()
        for source in sources:
            ahead.append(threads.submit(read, source))
            if len(ahead) > 2 * count:
                yield done(ahead.popleft())
        while ahead:
            yield done(ahead.popleft())


def _read(path: Path, encoding: str | None, worker: _Worker) -> Document:
    try:
        if path.is_dir():
            raise Unreadable("This folder cannot be listed.")
        if not path.is_file():
            raise Unreadable("It is a broken link, or no regular file.")
        if not is_document(path):
            raise Unreadable(f"Files ending in {path.suffix} are not read. Save it as text, Markdown, PDF or .docx.")
        if kind := KINDS.get(path.suffix.lower()):
            require_extra("documents", *_LIBRARIES[kind])
        document = worker.read(kind, path) if kind else _plain(path, encoding)
    except OSError as error:
        raise Unreadable(f"It cannot be read: {error.strerror or first_line(error)}.") from None
    except UserError as error:  # a library is not installed
        raise Unreadable(str(error)) from None
    if is_blank(document.text):
        raise Unreadable(document.caveat or "It holds no text.")
    return document


def _plain(path: Path, encoding: str | None) -> Document:
    if path.stat().st_size > _MOST_TEXT_BYTES:
        raise Unreadable(f"It is over the limit of {_MOST_TEXT_BYTES:,} bytes. Split it.")
    data = path.read_bytes()
    try:  # A folder mixes encodings, so the one that is named for its old files must not garble the others.
        text = tidy(decode(data, path, encoding and encoding_of(data, encoding)))
    except UserError:
        raise Unreadable(
            f"It is not {encoding} text." if encoding else "It is not text, or needs its encoding named in --encoding."
        ) from None
    check_length(len(text))
    return Document(text)
