"""Recovers a hidden map of wave speeds from recordings made around it, and draws the result."""

import argparse
import sys
import time
from importlib.util import find_spec
from pathlib import Path

_SIZE = 96  # The map has this many cells along each side.
_PACKAGE_OF_MODULE = {"scipy": "scipy", "matplotlib": "matplotlib", "PIL": "pillow"}


def main(argv: list[str] | None = None) -> None:
    options = _parse(argv)
    if missing := [
        package for module, package in _PACKAGE_OF_MODULE.items() if not find_spec(module)
    ]:
        sys.exit(f"The demo needs {', '.join(missing)}: pip install 'undertow[demo]'")

    from undertow.demo import maps

    output, picture = options.output, options.picture
    try:
        hidden = maps.whirlpool(_SIZE) if picture is None else maps.from_picture(picture, _SIZE)
    except maps.PictureError as error:
        sys.exit(str(error))
    if picture is not None and output.exists() and output.samefile(picture):
        sys.exit(f"The result would overwrite {picture}: name another file with --output")
    if output.is_dir() or not output.parent.is_dir():
        sys.exit(f"Cannot write {output}: --output must name a file in a folder that exists")

    from undertow.demo.figure import draw
    from undertow.demo.inversion import invert

    began = time.perf_counter()
    result = invert(hidden, options.iterations)
    seconds = time.perf_counter() - began
    print(f"The misfit fell {result.reduction:,.0f}-fold in {seconds:.1f} s.")
    try:
        draw(result, output)
    except OSError as error:
        sys.exit(f"Cannot write {output}: {error.strerror or error}")
    print(f"Wrote {output}")


def _parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m undertow.demo", description=__doc__)
    parser.add_argument(
        "picture", nargs="?", type=Path, help="the map, brighter being faster (default: built in)"
    )
    parser.add_argument(
        "-o", "--output", type=Path, default="undertow-demo.png", help="default: %(default)s"
    )
    parser.add_argument("--iterations", type=int, default=60, help="default: %(default)s")
    options = parser.parse_args(argv)
    if options.iterations < 1:
        parser.error("--iterations must be at least 1")
    return options


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
