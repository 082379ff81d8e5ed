"""Unpacks Debian's packages into a folder, from the mirrors that apt is set to use.

Nothing is installed, and apt's own lists are left alone, so this needs no privilege.
"""

import re
import subprocess
import tempfile
from pathlib import Path

from lab import LabError

RELEASE = "bookworm"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def unpack(into: Path, *, backports: list[str], alone: list[str], kernels: list[str]) -> None:
    """Takes `backports` with what this machine lacks for them, and `alone` with nothing.

    Each of `kernels` is a metapackage, which stands for the image that it depends on.
    """
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        archives = folder / "archives"
        for needed in ("lists/partial", "archives/partial", "parts"):
            (folder / needed).mkdir(parents=True)
        (folder / "sources.list").write_text(_sources())
        settings = {
            "Dir::Etc::SourceList": folder / "sources.list",
            "Dir::Etc::SourceParts": folder / "parts",
            "Dir::State::Lists": folder / "lists",
            "Dir::Cache": folder,
            "Debug::NoLocking": "true",
            "APT::Sandbox::User": "root",
            "APT::Install-Recommends": "false",
            "Acquire::Retries": "3",
        }

        def apt(program: str, *args: str) -> str:
            options = [f"-o{name}={value}" for name, value in settings.items()]
            return _output(program, *options, *args, cwd=archives)

        apt("apt-get", "update", "--error-on=any")
        target = f"--target-release={RELEASE}-backports"
        apt("apt-get", "install", "--yes", "--download-only", "--reinstall", target, *backports)
        images = re.findall(r"Depends: (linux-image-\S+)", apt("apt-cache", "depends", *kernels))
        apt("apt-get", "download", *alone, *images)
        for package in sorted(archives.glob("*.deb")):
            _output("dpkg-deb", "--extract", str(package), str(into))


def _sources() -> str:
    """This machine's sources for the release and its updates, with backports beside them."""
    fields = "--format=$(CODENAME) $(REPO_URI)"
    listed = _output("apt-get", "indextargets", fields, "Origin: Debian")
    mirrors = dict(line.split() for line in listed.splitlines())
    if RELEASE not in mirrors:
        raise LabError(f"apt knows no mirror of Debian {RELEASE}. Is `apt-get update` due?")
    mirrors.setdefault(f"{RELEASE}-backports", mirrors[RELEASE])
    return "".join(
        f"deb [arch=amd64 signed-by={KEYRING}] {mirror} {suite} main\n"
        for suite, mirror in mirrors.items()
        if suite.startswith(RELEASE)
    )


def _output(*command: str, cwd: Path | None = None) -> str:
    done = subprocess.run(["env", "LC_ALL=C", *command], cwd=cwd, capture_output=True, text=True)
    if done.returncode != 0:
        raise LabError(f"{command[0]} failed:\n{done.stdout}{done.stderr}")
    return done.stdout
