"""`ascmm doctor --bundle`: a zip file for a bug report. It holds no secret, no folder's name and nothing of a model."""

import io
import os
import platform
import sys
import traceback
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import metadata
from pathlib import Path

import click

from ascmm.db.files import publish, refuse_to_replace
from ascmm.db.snapshots import public_message
from ascmm.errors import AscmmError

DRIVER_VERSION = Path("/usr/local/Ascend/driver/version.info")
# Named one by one, since any other variable may hold a secret.
VARIABLES = (
    *("ASCEND_RT_VISIBLE_DEVICES", "ASCEND_LAUNCH_BLOCKING", "PYTORCH_NPU_ALLOC_CONF", "SOC_VERSION"),
    *("TASK_QUEUE_ENABLE", "VLLM_ASCEND_ENABLE_NZ", "VLLM_BATCH_INVARIANT", "VLLM_PLUGINS"),
)


class _Transcript(io.StringIO):
    """Keeps what is printed, and passes it on."""

    def __init__(self) -> None:
        super().__init__()
        self._screen = sys.stdout

    def write(self, text: str) -> int:
        self._screen.write(text)
        self._screen.flush()
        return super().write(text)


@contextmanager
def bundling(path: Path) -> Iterator[None]:
    """Write the file when the block ends, also if it fails."""
    refuse_to_replace(path)
    transcript, ending = _Transcript(), ""
    try:
        with redirect_stdout(transcript):
            yield
    except BaseException as error:
        ending = f"Error: {error}" if isinstance(error, AscmmError) else traceback.format_exc()
        raise
    finally:
        publish(path, _zipped({"doctor.txt": transcript.getvalue() + ending, **_facts()}))
        click.echo(f"Wrote {path}. Read it before you share it.")


def _facts() -> dict[str, str]:
    driver = DRIVER_VERSION.read_text().split() if os.access(DRIVER_VERSION, os.R_OK) else ["none"]
    host = [platform.platform(), f"Python {platform.python_version()}", f"{os.cpu_count()} CPUs", "Driver:", *driver]
    return {
        "host.txt": "\n".join(host + [f"{name}={os.environ[name]}" for name in VARIABLES if name in os.environ]),
        "packages.txt": "\n".join(sorted({f"{each.name}=={each.version}" for each in metadata.distributions()})),
    }


def _zipped(texts: dict[str, str]) -> bytes:
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in texts.items():
            archive.writestr(name, public_message(text).encode(errors="replace") + b"\n")
    return content.getvalue()
