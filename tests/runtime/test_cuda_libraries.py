"""The CUDA provider's shared libraries, checked without a GPU: by reading their ELF files, and with a stub driver."""

import importlib.metadata
import mmap
import os
import platform
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import onnxruntime
import pytest
from backend_checks import RUN_DIRECTORY
from packaging.requirements import Requirement
from support import QUICK_TIMING_OPTIONS, REPOSITORY_ROOT, TOOLKIT_COMMAND

from toolkit.runtime.backends import BACKENDS, CUDA

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="reads x86-64 ELF files"),
]
PACKAGE_DIRECTORY = Path(onnxruntime.__file__).parent
CUDA_PROVIDER = PACKAGE_DIRECTORY / "capi/libonnxruntime_providers_cuda.so"
TENSORRT_PROVIDER = PACKAGE_DIRECTORY / "capi/libonnxruntime_providers_tensorrt.so"
SYSTEM_LIBRARY = re.compile(r"(ld-linux-x86-64|lib(c|dl|gcc_s|m|pthread|rt|stdc\+\+|z))\.so")  # required by manylinux
DRIVER_LIBRARY = re.compile(r"lib(cuda|nvidia-[\w-]+)\.so")
# cuDNN names these but does not link them, and its wheel neither contains nor requires them.
UNPUBLISHED_LIBRARIES = {"libcask_profile_interface.so", "libtgenfe_nvrtc_shared.so"}


def is_provided_by_host(name):
    return bool(SYSTEM_LIBRARY.match(name) or DRIVER_LIBRARY.match(name))


def run_readelf(*arguments):
    return subprocess.run(["readelf", "--wide", *arguments], capture_output=True, text=True, check=True).stdout


def list_linked_libraries(path):
    names = re.findall(r"\(NEEDED\).*\[(.*)\]", run_readelf("--dynamic", path))
    return {name for name in names if not is_provided_by_host(name)}


def list_named_libraries(path):
    """The library names among a file's strings, which include the arguments of dlopen. Versions are left out."""
    with path.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
        names = {name.decode() for name in re.findall(rb"lib[\w+-]{2,40}\.so(?=[.\0])", content)}
    return {name for name in names - UNPUBLISHED_LIBRARIES if not is_provided_by_host(name)}


def collect_declared_libraries():
    """The shared libraries that a plain install brings, by file name. Other installed packages do not count."""
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    pending = [(Requirement(text), "") for text in project["dependencies"]]
    visited = set()
    while pending:
        requirement, parent_extra = pending.pop()
        if requirement.marker and not requirement.marker.evaluate({"extra": parent_extra}):
            continue
        for extra in ("", *requirement.extras):
            if (requirement.name, extra) not in visited:
                visited.add((requirement.name, extra))
                pending += [(Requirement(text), extra) for text in importlib.metadata.requires(requirement.name) or ()]
    files = (file for name in {name for name, _ in visited} for file in importlib.metadata.files(name))
    return {file.name: Path(file.locate()) for file in files if ".so" in file.name}


def test_declared_dependencies_provide_every_library_of_the_cuda_provider():
    declared = collect_declared_libraries()
    declared |= {re.sub(r"\.so\..*", ".so", name): path for name, path in declared.items()}
    # The compiler inlines some of the provider's dlopen arguments, so ONNX Runtime's own list supplies them.
    pending = {CUDA_PROVIDER.name, *(parts[-1] for parts in onnxruntime._get_nvidia_dll_paths(is_windows=False))}
    visited, missing = set(), set()
    while pending:
        name = pending.pop()
        if name not in declared:
            missing.add(name)
        elif (path := declared[name]) not in visited:
            visited.add(path)
            pending |= list_linked_libraries(path) | list_named_libraries(path)
    assert not missing
    assert {"libcurand.so.10", "libcudnn_engines_precompiled.so.9"} < {path.name for path in visited}


def test_backends_check_every_library_that_their_provider_links():
    assert list_linked_libraries(CUDA_PROVIDER) <= set(CUDA.list_libraries())
    assert list_linked_libraries(TENSORRT_PROVIDER) <= set(BACKENDS["tensorrt"].list_libraries())


@pytest.fixture(scope="module")
def stub_driver_environment(tmp_path_factory):
    """Environment variables under which libcuda.so.1 reports CUDA 13, and fails every other call."""
    directory = tmp_path_factory.mktemp("driver")
    symbols = set(re.findall(r"UND (cu[A-Z]\w+)", run_readelf("--dyn-syms", CUDA_PROVIDER)))
    functions = dict.fromkeys(symbols, "() { return 100; }")  # CUDA_ERROR_NO_DEVICE
    functions |= {"cuInit": "() { return 0; }", "cuDriverGetVersion": "(int* out) { *out = 13000; return 0; }"}
    source = "\n".join(f'extern "C" int {name}{body}' for name, body in functions.items())
    command = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", directory / "libcuda.so.1"]
    subprocess.run(command, input=source, text=True, check=True)
    return os.environ | {"LD_LIBRARY_PATH": str(directory)}


def run_process(environment, *command):
    return subprocess.run([*map(str, command)], env=environment, capture_output=True, encoding="utf-8")


def test_cuda_provider_loads_and_reaches_the_driver(stub_driver_environment):
    script = "from toolkit.runtime.backends import CUDA; print(CUDA.get_unavailable_reason())"
    assert "CUDA failure" in run_process(stub_driver_environment, sys.executable, "-c", script).stdout


def test_missing_library_is_named_by_doctor_and_by_default_commands(stub_driver_environment, tmp_path):
    """ONNX Runtime is imported from a directory whose `nvidia` package lacks cuRAND."""
    (tmp_path / "onnxruntime").mkdir()
    for path in PACKAGE_DIRECTORY.iterdir():
        (tmp_path / "onnxruntime" / path.name).symlink_to(path)
    for path in PACKAGE_DIRECTORY.parent.glob("nvidia/*/lib/*"):
        if "curand" not in path.name:
            link = tmp_path / path.relative_to(PACKAGE_DIRECTORY.parent)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path)
    environment = stub_driver_environment | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(REPOSITORY_ROOT)])}
    expected = "missing shared libraries: libcurand.so.10"

    doctor = run_process(environment, *TOOLKIT_COMMAND, "doctor")
    assert re.search(f"provider cuda +broken +{expected}\n", doctor.stdout), doctor
    assert 'pip install "onnxruntime-gpu[cuda]"' in doctor.stdout
    bench = run_process(
        environment, *TOOLKIT_COMMAND, "bench", RUN_DIRECTORY / "model.fp32.onnx", *QUICK_TIMING_OPTIONS
    )
    assert bench.returncode == 0
    assert f"Using the CPU, because the CUDA provider cannot run: {expected}" in bench.stderr


def test_cuda_provider_parses_the_options_of_each_setting(stub_driver_environment):
    """The provider parses its options before its first CUDA call, so that call's failure shows that they are valid."""
    script = f"""
from pathlib import Path
from toolkit.runtime import session
from toolkit.runtime.backends import CUDA
from toolkit.runtime.model import read_model
from toolkit.runtime.runner import Runner

CUDA.load_libraries()
runner = Runner(read_model(Path({str(RUN_DIRECTORY / "model.fp32.onnx")!r})), CUDA)
option_sets = [CUDA.build_provider_options(runner.with_settings(settings).config) for settings in CUDA.list_settings()]
for options in [*option_sets, dict(prefer_nwhc="1")]:
    try:
        session.open_session(runner.model.path, (session.CUDA, options))
    except Exception as error:
        print(error)
"""
    *valid, misspelled = run_process(stub_driver_environment, sys.executable, "-c", script).stdout.splitlines()
    assert ["CUDA failure" in line for line in valid] == [True] * len(CUDA.list_settings())
    assert "CUDA failure" not in misspelled
