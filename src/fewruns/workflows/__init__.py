"""One config and one run function for each command, shared by the CLI and problem files."""

import lazy_loader

# The names in __init__.pyi are imported on first use, so a command loads only its own workflow.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
