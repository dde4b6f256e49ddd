"""The demo, on a small map."""

import numpy as np
import pytest
from PIL import Image

from undertow.demo import __main__ as command
from undertow.demo.inversion import invert
from undertow.demo.maps import whirlpool


@pytest.fixture(autouse=True)
def small(monkeypatch, tmp_path):
    monkeypatch.setattr(command, "_SIZE", 16)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("truth", [whirlpool(24), np.zeros((24, 24))])
def test_the_map_is_recovered(truth):
    found = invert(truth, 25)
    assert found.reduction > 100
    assert np.abs(found.result - truth).mean() < 0.3 * np.abs(found.start - truth).mean()


@pytest.mark.parametrize("picture", [[], ["in.png"]])
def test_the_command_shows_progress_and_writes_a_png(picture, capsys):
    Image.linear_gradient("L").save("in.png")
    command.main([*picture, "--iterations", "2"])
    captured = capsys.readouterr()
    assert "2/2" in captured.err and "-fold" in captured.out
    with Image.open("undertow-demo.png") as image:
        assert image.format == "PNG" and len(image.getcolors(1 << 20)) > 50


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["absent.png"], "Cannot read absent.png"),
        (["in.png", "-o", "in.png"], "would overwrite in.png"),
        (["-o", "absent/out.png"], "Cannot write absent"),
    ],
)
def test_a_mistake_gets_one_line(argv, message):
    Image.new("L", (2, 2)).save("in.png")
    with pytest.raises(SystemExit, match=message) as caught:
        command.main(argv)
    assert "\n" not in caught.value.code


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(command, "find_spec", lambda module: module != "PIL")
    with pytest.raises(SystemExit, match=r"needs pillow: pip install 'undertow\[demo\]'"):
        command.main([])
