"""Which package and device a provider loads, and the errors when it cannot load."""

import pytest
from support import run_cli

from studykit.providers import ProviderUnavailableError, make_provider
from studykit.providers.onnxruntime import builtin_providers, vulkan


def test_the_adapter_is_the_one_that_the_loader_created():
    log = 'LAYER: Using "llvmpipe (LLVM 20)" with driver: "a.so"\nLAYER: Using "Radeon 780M" with driver: "b.so"'
    assert vulkan.parse_adapter_name(log) == "Radeon 780M"
    assert vulkan.parse_adapter_name("") is None


def test_a_build_that_lacks_a_provider_gets_its_own_package(monkeypatch):
    monkeypatch.setattr(builtin_providers, "list_installed_providers", lambda: ["CUDAExecutionProvider"])
    assert make_provider("cuda").get_download() is None
    assert make_provider("directml").get_download().package == "onnxruntime-directml"
    download = make_provider("cuda@1.23.0").get_download()
    assert (download.package, download.extra_requirements) == ("onnxruntime-gpu", ("onnxruntime-gpu[cuda,cudnn]",))
    assert make_provider("tensorrt").get_download().package == "onnxruntime-gpu"


def test_a_provider_that_cannot_load_is_one_error(tmp_path):
    process = run_cli("run", "--providers", "NnapiExecutionProvider", "--ops", "Exp", "--out", tmp_path)
    assert process.returncode == 2
    assert len(process.stderr.splitlines()) == 1
    assert "Nnapi" in process.stderr


def test_a_worker_lists_its_libraries():
    provider = make_provider("cpu")
    provider.start()
    loaded_files = provider.list_loaded_files()
    provider.close()
    assert any("onnxruntime" in path for path in loaded_files)


@pytest.mark.parametrize(
    "provider, driver_version, message",
    [("cuda@1.32.0", 12, "CUDA 13.*cuda@1.26.0"), ("tensorrt@1.27.0", 12, "CUDA 13"), ("cuda@1.26.0", 11, "CUDA 12")],
)
def test_an_old_driver_is_rejected_before_the_download(provider, driver_version, message, monkeypatch):
    class Driver:
        def cuDriverGetVersion(self, pointer):
            pointer._obj.value = 1000 * driver_version + 40

    monkeypatch.setattr(builtin_providers.ctypes, "CDLL", lambda _: Driver())
    monkeypatch.setattr(builtin_providers.Download, "ensure_environment", lambda _: pytest.fail("the download started"))
    with pytest.raises(ProviderUnavailableError, match=message):
        make_provider(provider).start()
