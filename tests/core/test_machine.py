"""Finding GPUs and telling machines apart, on file trees that stand in for other systems."""

import platform
import subprocess

import pytest

from polyvote.common import machine
from polyvote.engines import machine_key
from polyvote.engines.gpu import devices, tensorrt
from polyvote.engines.gpu.devices import gpu_key, has_gpu_driver


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file under a folder that takes the root's place."""
    monkeypatch.setattr(devices, "_ROOT", tmp_path)
    monkeypatch.setattr(devices, "_WINDOWS", False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def write(name, text=""):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    return write


@pytest.mark.parametrize(
    ("files", "found"),
    [
        ([], False),
        (["dev/nvidia1"], True),
        (["dev/dxg", "usr/lib/wsl/lib/libcuda.so.1"], True),
        (["dev/dxg", "usr/lib/wsl/drivers/nv_dispi.inf_amd64/libcuda.so.1.1"], True),
        (["dev/dxg", "usr/lib/wsl/lib/libd3d12.so"], False),  # a GPU of another make
        (["proc/driver/nvidia/version"], False),  # a container that was given no GPU
    ],
)
def test_a_gpu_is_found_on_linux_and_wsl2(write, files, found):
    for name in files:
        write(name)
    assert has_gpu_driver() == found


def test_the_gpu_key_follows_the_gpus_and_the_driver_on_linux(write, monkeypatch):
    keys = [gpu_key()]
    for name, text in [
        ("dev/nvidia0", ""),
        ("proc/driver/nvidia/version", "580"),
        ("proc/driver/nvidia/version", "590"),
        ("proc/driver/nvidia/gpus/1/information", "Model: T4"),
        ("proc/driver/nvidia/gpus/1/information", "Model: L4\nIRQ: 1"),
    ]:
        write(name, text)
        keys.append(gpu_key())
    write("proc/driver/nvidia/gpus/1/information", "Model: L4\nIRQ: 2")
    assert gpu_key() == keys[-1]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert len({*keys, gpu_key()}) == 7


def test_a_gpu_is_found_and_keyed_on_windows(write, monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "_WINDOWS", True)
    monkeypatch.setenv("SYSTEMROOT", str(tmp_path))
    assert not has_gpu_driver()
    write("System32/nvcuda.dll", "old")
    assert has_gpu_driver()
    keys = [gpu_key()]
    write("System32/nvcuda.dll", "newer")
    keys.append(gpu_key())
    monkeypatch.setattr(devices, "_nvml_names", lambda: [b"Another GPU"])
    assert len({*keys, gpu_key()}) == 3


@pytest.mark.parametrize("package", ["onnxruntime", "onnxruntime_gpu", "openvino", "torch"])
def test_the_machine_key_follows_each_engines_release(write, monkeypatch, tmp_path, package):
    before = machine_key.__wrapped__()
    write(f"{package}-99.dist-info/METADATA", f"Name: {package}\nVersion: 99")
    monkeypatch.syspath_prepend(tmp_path)
    assert machine_key.__wrapped__() != before


def test_the_machine_key_follows_tensorrts_library(write, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv(tensorrt._SEARCH_PATH, str(tmp_path))
    keys = {machine_key.__wrapped__()}
    for version in ("10.15", "10.16"):
        write("tensorrt_cu13_libs-10.dist-info/METADATA", f"Name: x\nVersion: {version}")
        keys.add(machine_key.__wrapped__())
        write(f"library.{version}")
        (link := tmp_path / tensorrt._LIBRARY).unlink(missing_ok=True)
        link.symlink_to(f"library.{version}")
        keys.add(machine_key.__wrapped__())
    assert len(keys) == 5


@pytest.mark.parametrize(
    ("system", "models"),
    [
        ("Darwin", ["Apple M1", "Apple M4"]),
        ("Windows", ["AMD64 Family 25 Model 33", "AMD64 Family 26 Model 68"]),
        ("Linux", ["CPU part: 0xd0c", "CPU part: 0xd40"]),
    ],
)
def test_processors_are_told_apart_on_every_system(write, monkeypatch, tmp_path, system, models):
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(machine, "CPUINFO", tmp_path / "cpuinfo")
    for model in models:
        if system == "Darwin":
            monkeypatch.setattr(subprocess, "check_output", lambda *_, name=model, **__: name)
        elif system == "Windows":
            monkeypatch.setattr(platform, "processor", lambda name=model: name)
        else:
            write("cpuinfo", model)
        assert model in machine.processor.__wrapped__()
