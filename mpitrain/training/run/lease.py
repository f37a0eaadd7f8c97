"""One job at a time in a run directory.

`flock` is local to the node on some NFS and Lustre mounts, so the lock is a file, `.lease.<n>`, that
names its holder and is renewed while the job runs. The highest number holds the lease. A job takes
over by creating the next number, which only one can do; no clocks are compared between hosts.
"""

import json
import logging
import os
import secrets
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from mpitrain.errors import Failure, InputError
from mpitrain.job.activity import activity

log = logging.getLogger(__name__)

FORMAT = 1
EXPIRY = 60.0
"""Seconds without renewal after which a holder on another host counts as dead."""
GRACE = 2.0
"""Seconds that a holder on this host gets to die: it outlives its killed launcher by a moment."""


def _machine() -> str:
    """Identifies the namespace of process ids. It differs after a reboot, and in a container."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def _start_time(pid: int) -> str | None:
    """Tells a live process from an earlier one with the same id. None if it is dead."""
    with suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return None if fields[0] in "ZX" else fields[19]
    try:
        with suppress(PermissionError):
            os.kill(pid, 0)
    except ProcessLookupError:
        return None
    return ""  # Alive, but /proc is absent or hides it.


class Lease:
    def __init__(self, run_dir: Path, expiry: float = EXPIRY) -> None:
        self.run_dir = Path(run_dir)
        self._expiry = expiry
        self._me = {
            "format": FORMAT,
            "host": socket.gethostname(),
            "machine": _machine(),
            "pid": os.getpid(),
            "birth": _start_time(os.getpid()),
            "token": secrets.token_hex(8),
        }
        self._number = 0
        self._renewals = 0
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._keep_renewing, name="lease", daemon=True)

    def _path(self, number: int) -> Path:
        return self.run_dir / f".lease.{number}"

    def _numbers(self) -> list[int]:
        endings = [name[7:] for name in os.listdir(self.run_dir) if name.startswith(".lease.")]
        return sorted(int(ending) for ending in endings if ending.isdecimal())

    def _text(self) -> bytes:
        # Of constant length and rewritten in place, so that a full disk does not stop the renewal.
        return json.dumps(self._me | {"renewals": self._renewals}).ljust(511).encode() + b"\n"

    def _holder(self, number: int) -> dict[str, Any] | None:
        """None if the lease is gone; empty if it cannot be understood, as before its first write."""
        try:
            holder = json.loads(self._path(number).read_bytes())
        except FileNotFoundError:
            return None
        except ValueError:
            return {}
        return holder if isinstance(holder, dict) and isinstance(holder.get("pid"), int) else {}

    def __enter__(self) -> Self:
        self.run_dir.mkdir(parents=True, exist_ok=True)
        while True:
            last = max(self._numbers(), default=0)
            if last:
                self._wait_for_holder(last)
            if self._create(last + 1):
                break
        for number in self._numbers():
            if number < self._number:
                self._path(number).unlink(missing_ok=True)
        self._renewer.start()
        return self

    def _create(self, number: int) -> bool:
        try:
            file = open(self._path(number), "xb")  # noqa: SIM115
        except FileExistsError:
            return False
        try:
            with file:
                file.write(self._text())
        except OSError as error:
            self._path(number).unlink()
            error.filename = self.run_dir
            raise
        # A number can come free again while this job waits, after a later one has been taken.
        if max(self._numbers(), default=0) != number:
            self._path(number).unlink(missing_ok=True)
            return False
        self._number = number
        return True

    def _wait_for_holder(self, number: int) -> None:
        """Return once the holder of a lease is known to be dead; raise if it is alive."""
        start, age, first, told = time.monotonic(), self._age(number), None, False
        while (holder := self._holder(number)) is not None:
            waited = time.monotonic() - start
            if not holder:
                if waited > GRACE:
                    return  # Its creator was killed before it could write its name.
            elif (holder.get("host"), holder.get("machine")) == (self._me["host"], self._me["machine"]):
                if _start_time(holder["pid"]) not in (holder.get("birth"), ""):
                    return
                if waited > GRACE:
                    raise self._in_use(holder)
            else:
                first = first or holder
                if holder != first:
                    raise self._in_use(holder)
                if age + waited > self._expiry:
                    return
                if not told:
                    told = True
                    message = "%s was last used on %s. Waiting up to %.0f s to see whether that job lives."
                    log.info(message, self.run_dir, holder.get("host"), self._expiry - age)
            activity.beat()
            time.sleep(min(0.1, self._expiry / 20))

    def _age(self, number: int) -> float:
        """Seconds since a lease was renewed, by the file server's clock."""
        probe = self.run_dir / f".lease.{self._me['token']}.clock"
        try:
            probe.touch()
            with open(self._path(number), "rb") as file:  # Opening it refreshes NFS's cached attributes.
                return max(0.0, probe.stat().st_mtime - os.fstat(file.fileno()).st_mtime)
        except FileNotFoundError:
            return 0.0
        finally:
            probe.unlink(missing_ok=True)

    def _in_use(self, holder: dict[str, Any]) -> InputError:
        return InputError(
            f"{self.run_dir}: another job is writing here (process {holder['pid']} on {holder.get('host')})."
            "\nWait for it, stop it with a STOP file in that directory, or use another run_dir."
        )

    def confirm(self) -> None:
        """Raise if the lease has passed to another job, as it may while this one is suspended."""
        holder = self._holder(self._number)
        mine = holder is not None and holder.get("token", self._me["token"]) == self._me["token"]
        if not mine or self._numbers()[-1:] != [self._number]:
            raise Failure(
                f"{self.run_dir}: this job has lost the run directory: another job took it over, or it was "
                "removed.\nThis job ends without saving."
            )

    def _keep_renewing(self) -> None:
        while not self._released.wait(self._expiry / 12):
            self._renewals += 1
            with suppress(OSError):  # A passing fault of the file system: the next renewal may work.
                self.confirm()
                with open(self._path(self._number), "r+b") as file:
                    file.write(self._text())

    def __exit__(self, *error: object) -> None:
        self._released.set()
        self._renewer.join(5)
        with suppress(OSError):
            if (self._holder(self._number) or {}).get("token") == self._me["token"]:
                self._path(self._number).unlink()
