"""Prepares a runtime image's Python files. The interpreter that the image is for runs it.

Usage: stage.py LANG RUNTIME

Copies the standard library into LANG, and compiles that and RUNTIME for their places in the guest,
/var/lang and /var/runtime. Prints the path of each host file that it copied.
"""

import os
import py_compile
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

# These need a display, or are for installing packages.
UNWANTED = {"_tkinter", "ensurepip", "idlelib", "tkinter", "turtle", "turtledemo"}
UNWANTED_FOLDERS = {"__pycache__", "test", "tests"}


def is_standard(entry: Path) -> bool:
    """Goes by Python's own list, so site-packages and whatever else the host added stay out."""
    module = entry.name.partition(".")[0]
    listed = module in sys.stdlib_module_names and module not in UNWANTED
    return listed or module.startswith("_sysconfigdata") or module == "LICENSE"


def files_under(entry: Path) -> Iterator[Path]:
    if entry.is_symlink() and entry.resolve().parent != entry.parent.resolve():
        return  # It could lead to any file on the host.
    if entry.is_file():
        yield entry
    elif entry.is_dir() and entry.name not in UNWANTED_FOLDERS:
        for child in sorted(entry.iterdir()):
            yield from files_under(child)


def copy_standard(source: Path, destination: Path) -> None:
    for entry in filter(is_standard, sorted(source.iterdir())):
        for file in files_under(entry):
            copy = destination / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
            print(file)


def compile_file(source: Path, guest_path: Path, output: Path | None = None) -> None:
    # An image never changes, so an import need not compare a .pyc with its source.
    py_compile.compile(
        str(source),
        cfile=str(output) if output else None,
        dfile=str(guest_path),
        doraise=True,
        invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH,
    )


def main(lang: Path, runtime: Path) -> None:
    # Python finds its library relative to its executable, in this place.
    library = lang / sys.platlibdir / f"python{sysconfig.get_python_version()}"
    copy_standard(Path(os.__file__).parent, library)
    extensions = next(Path(folder) for folder in sys.path if folder.endswith("lib-dynload"))
    (library / extensions.name).mkdir()
    copy_standard(extensions, library / extensions.name)

    shutil.rmtree(runtime / "simplejson" / "tests", ignore_errors=True)
    shutil.rmtree(runtime / "bin", ignore_errors=True)  # Scripts that name the host's Python.
    for folder, mount in ((lang, Path("/var/lang")), (runtime, Path("/var/runtime"))):
        for source in sorted(folder.rglob("*.py")):
            compile_file(source, mount / source.relative_to(folder))
    # Python caches no script, but it runs a compiled one.
    wrapper = runtime / "bootstrap.py"
    compile_file(wrapper, Path("/var/runtime", wrapper.name), wrapper.with_suffix(".pyc"))

    # awslambdaric hides a failure to load this, which a missing libstdc++ would cause.
    sys.path.insert(0, str(runtime))
    __import__("runtime_client")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
