"""Runs the stock Lambda client, awslambdaric, so that it can be cloned from a template.

What runs before `unpack_environment` is the same for every function, so templates share the pages
that it fills. What runs after the first invocation arrives is paid for by every cold start.
"""

import _thread
import gc
import json
import os
import site
import sys
from collections.abc import Callable
from types import ModuleType

# The client imports this after the handler, by when its pages could not be shared.
import awslambdaric.lambda_runtime_hooks_runner  # noqa: F401
from awslambdaric import bootstrap
from awslambdaric.lambda_runtime_client import InvocationRequest, LambdaRuntimeClient


class TemplateClient(LambdaRuntimeClient):  # type: ignore[misc]  # The base class has no types.
    """Has the template taken inside the first `invocation/next`.

    The stock `restore/next` goes through http.client, so a clone would parse a reply in Python and
    then open a connection. This one wakes in the C client, with its first event already there.
    """

    _held: InvocationRequest | None = None

    def restore_next(self) -> None:
        """Runs between the before-snapshot hooks and the after-restore hooks."""
        reseeders = loaded_reseeders()
        # Or a clone's first collection would write to, and so copy, the whole heap.
        gc.freeze()
        if _thread._count():
            # Another thread may serve connections, for which a clone wakes with no event.
            super().restore_next()
        else:
            self._held = super().wait_next_invocation()
        for reseed in reseeders:
            reseed()

    def wait_next_invocation(self) -> InvocationRequest:
        held, self._held = self._held, None
        return held or super().wait_next_invocation()


def loaded_reseeders() -> list[Callable[[], object]]:
    """Returns a way to reseed each global generator that init may have drawn from."""
    # By the generator, since a function may have a module of its own that is called `random`.
    generators = (
        getattr(sys.modules.get("random"), "_inst", None),
        sys.modules.get("numpy.random"),
    )
    seeds = (getattr(generator, "seed", None) for generator in generators)
    reseeders = [seed for seed in seeds if seed]
    if (ssl := sys.modules.get("_ssl")) and not draw_from_kernel(ssl):
        # This reseeds OpenSSL's primary generator, and each thread's follows on its next use.
        reseeders.append(lambda: ssl.RAND_add(os.urandom(32), 32))
    return reseeders


def draw_from_kernel(ssl: ModuleType) -> bool:
    """Leaves OpenSSL with no state to clone, unless this Python hides it.

    Reseeding comes too late for a thread that wakes before the main one.
    """
    try:
        from ctypes import CDLL

        ours = CDLL(os.path.join(os.path.dirname(__file__), "kernel_rand.so"))
        return bool(CDLL(getattr(ssl, "__file__", None)).RAND_set_rand_method(ours.KERNEL_RAND))
    except (ImportError, AttributeError):
        return False


def unpack_environment() -> None:
    """Replaces the environment that Python started in with the function's own."""
    packed = os.environb.get(b"_QUICKMATCH_ENVIRONMENT")
    if packed is None:
        # An exec wrapper started Python, in the function's own environment.
        return
    variables: dict[str, str] = json.loads(packed)
    os.environ.clear()
    os.environb.update({name.encode(): value.encode() for name, value in variables.items()})


def add_layers() -> None:
    """Puts the layers' packages just after the function's own, and obeys their `.pth` files."""
    if os.path.isdir("/opt/python"):
        folders = [f"/opt/python/lib/python3.{sys.version_info.minor}/site-packages", "/opt/python"]
        sys.path[1:1] = folders
        for folder in folders:
            site.addsitedir(folder)


def main() -> None:
    unpack_environment()
    sys.path.insert(0, os.environ["LAMBDA_TASK_ROOT"])
    add_layers()
    # On Python 3.12 and later the stock client would wait for each event on a new thread, to stay
    # open to signals. An idle guest is frozen and gets none.
    client = TemplateClient(os.environ["AWS_LAMBDA_RUNTIME_API"], use_thread_for_polling_next=False)
    bootstrap.run(os.environ["_HANDLER"], client)


if __name__ == "__main__":
    main()
