"""A test that takes `device` runs on the simulator, and again on a GPU if there is one."""

import atexit
import functools
import itertools
import re
import shutil
import site
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

import undertow as ut
from tests.gpu.stand_in import Libraries, StandIn
from undertow.backends.cuda import Compiled, Device, inspect_ptx, streams
from undertow.runtime import devices

_indices = itertools.count(100)  # Compiled kernels are remembered by the name of their device.


@functools.cache
def _why_no_gpu():
    try:
        ut.empty(1, device="cuda")
    except RuntimeError as error:
        return str(error).partition(";")[0]
    return None


@pytest.fixture
def gpu():
    if reason := _why_no_gpu():
        pytest.skip(reason)
    return "cuda"


@pytest.fixture
def no_gpu():
    if not _why_no_gpu():
        pytest.skip("there is a GPU")


@pytest.fixture(params=["cuda-sim", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param


@pytest.fixture
def open_stand_in(monkeypatch):
    drivers = []

    def open(architecture=90):
        drivers.append(driver := StandIn(architecture))
        driver.name = f"cuda:{(index := next(_indices))}"
        driver.device = Device(driver.name, index, driver)
        atexit.unregister(driver.device.settle)
        monkeypatch.setitem(devices.opened, driver.name, driver.device)
        return driver

    yield open
    assert not [fault for driver in drivers for fault in driver.faults]


@pytest.fixture
def driver(open_stand_in):
    return open_stand_in()


@pytest.fixture
def libraries(monkeypatch):
    libraries = Libraries()
    modules = {"torch": libraries.torch, "cupy": libraries.cupy}
    monkeypatch.setattr(streams, "sys", SimpleNamespace(modules=modules))
    return libraries


class Assembler:
    """Collects the kernels that a test compiles for a device, and puts their PTX through ptxas."""

    def __init__(self, program, folder):
        self.program, self.folder, self.kernels = program, folder, []

    def assemble(self, ptx, architecture):
        """Returns the bytes that it spills."""
        source = self.folder / "kernel.ptx"
        source.write_text(ptx)
        command = [self.program, "-v", f"-arch=sm_{architecture}", source, "-o", f"{source}.cubin"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return sum(map(int, re.findall(r"(\d+) bytes spill", result.stderr)))

    def assemble_all(self):
        """Returns the bytes that they spill, with PTX that is generated for each architecture."""
        texts = [(inspect_ptx(*kernel, sm), sm) for kernel in self.kernels for sm in (75, 80, 90)]
        return sum(self.assemble(ptx, sm) for ptx, sm in texts if ".entry" in ptx)


@pytest.fixture
def assembler(monkeypatch, tmp_path):
    wheels = (path for root in site.getsitepackages() for path in Path(root).glob("nvidia/*/bin"))
    program = shutil.which("ptxas", path=":".join(map(str, wheels))) or shutil.which("ptxas")
    if not program:
        pytest.skip("there is no ptxas; NVIDIA's wheel of it is for Linux")
    assembler, find = Assembler(program, tmp_path), Compiled._find

    def record(compiled, args):
        assembler.kernels.append((compiled._function, compiled._target, args[:-1]))
        return find(compiled, args)

    monkeypatch.setattr(Compiled, "_find", record)
    return assembler
