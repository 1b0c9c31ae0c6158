"""A process that reads PDF and Word files: a path comes in on each line, and a document goes out.

Each file is read in a fork of its own, under limits. So whatever it does to a library costs that file alone.
"""

import json
import os
import resource
import signal
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType

from mrc_ds.documents.document import Document, Unreadable


def _read_in_this_process(module: ModuleType, path: Path, gibibytes: float, seconds: int) -> Document:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for limit, most in ((resource.RLIMIT_DATA, int(gibibytes * 2**30)), (resource.RLIMIT_CPU, seconds)):
        hard = resource.getrlimit(limit)[1]
        resource.setrlimit(limit, (most if hard == resource.RLIM_INFINITY else min(most, hard), hard))
    signal.alarm(10 * seconds)  # a file on a disk that hangs takes no processor time
    try:
        document: Document = module.read(path)
    except Unreadable as problem:
        return Document("", caveat=str(problem))
    except OSError as error:
        return Document("", caveat=f"It cannot be read: {error.strerror}.")
    except MemoryError:
        raise
    except Exception as error:  # the libraries raise many kinds for a file that they do not understand
        return Document("", caveat=f"It is damaged, or of a kind that cannot be read ({type(error).__name__}).")
    return document


def _reply(kind: str, path: str, gibibytes: float, seconds: int) -> bytes:
    module = import_module(f"mrc_ds.documents.{kind}")  # before the fork, and so only once
    reading, writing = os.pipe()
    if (child := os.fork()) == 0:
        try:
            with open(writing, "w") as pipe:
                json.dump(_read_in_this_process(module, Path(path), gibibytes, seconds), pipe)
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writing)
    with open(reading, "rb") as pipe:
        reply = pipe.read()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status == 0:
        return reply
    is_late = -status in (signal.SIGXCPU, signal.SIGALRM)
    cause = (
        f"takes over the limit of {seconds} s" if is_late else f"takes over the limit of {gibibytes:g} GiB, or crashes"
    )
    return json.dumps(Document("", caveat=f"Reading it {cause}. Split it, or print it to a new PDF.")).encode()


def main() -> None:
    with open(os.dup(1), "wb", buffering=0) as replies:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # a library may print
        for line in sys.stdin:
            replies.writelines([_reply(*json.loads(line)), b"\n"])


if __name__ == "__main__":
    main()
