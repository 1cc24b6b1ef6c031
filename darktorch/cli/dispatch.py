"""Parsing of the command line, and the messages for errors that are no defects.

Only the requested command's module is imported, and it imports torch only when it runs.
"""

import argparse
import errno
import sys
from importlib import import_module
from pathlib import Path

from darktorch import __version__
from darktorch.cli.process import configure_process, restart_without_malloc_caches
from darktorch.errors import InputError
from darktorch.system import is_out_of_memory

COMMANDS = (
    *("train", "test", "detect", "compare", "check", "audit"),
    *("anchors", "info", "models", "cfg", "export", "download"),
)
# The top-level modules of requirements.txt that an inference-only install lacks.
_TRAINING_MODULES = (
    *("torch", "torchvision", "timm", "matplotlib", "tensorboard", "terminaltables"),
    *("yaml", "platformdirs", "psutil", "tqdm", "filelock", "jinja2"),
)


def _parse_command_name(arguments: list[str]) -> str:
    """Return the first argument if it is a command. Otherwise print the help, the version or an error, and exit."""
    if arguments and arguments[0] in COMMANDS:
        return arguments[0]
    parser = argparse.ArgumentParser("darktorch", description="Train, evaluate and run Darknet detectors.")
    parser.add_argument("--version", action="version", version=f"darktorch {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        subparsers.add_parser(name, help=(import_module(f"darktorch.cli.{name}").__doc__ or "").partition(". ")[0])
    return parser.parse_args(arguments[:1]).command


def _format_error(error: Exception) -> str | None:
    """Return the message for an error of the user's input or environment, or None for a defect."""
    if isinstance(error, InputError):
        return str(error)
    if is_out_of_memory(error):
        return "Out of memory. Lower --batch_size, --img_size or --n_cpu, or close other programs."
    if isinstance(error, ModuleNotFoundError) and error.name in _TRAINING_MODULES:
        return (
            f"This needs {error.name}, which is not installed. An inference-only install runs `detect` on exported "
            "models. For everything else, run `pip install .` in the darktorch directory."
        )
    if isinstance(error, OSError) and (error.filename or error.errno in (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)):
        location = error.filename or "A file cannot be written"
        return f"{location}: {error.strerror}. Check the path, its permissions and the free disk space."
    return None


def run_command(arguments: list[str] | None, command: str | None) -> int:
    """Parse the flags, run the command and return its exit status. The arguments are those of `main`."""
    flags = sys.argv[1:] if arguments is None else list(arguments)
    program_name = Path(sys.argv[0]).name
    try:
        if command is None:
            command = _parse_command_name(flags)
            program_name = f"darktorch {flags.pop(0)}"
        module = import_module(f"darktorch.cli.{command}")
        # With SUPPRESS, omitted flags are not passed to `run`, so each default is defined only in the called function.
        parser = argparse.ArgumentParser(program_name, description=module.__doc__, argument_default=argparse.SUPPRESS)
        module.add_flags(parser)
        options = vars(parser.parse_args(flags))
        if command in ("train", "audit") and arguments is None:
            restart_without_malloc_caches()
        configure_process()
        return module.run(**options) or 0
    except Exception as error:
        message = _format_error(error)
        if message is None:
            raise
    print(f"Error: {message}", file=sys.stderr)
    return 2
