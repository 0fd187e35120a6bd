"""Unpack a Chromium that computes WebNN on the CPU, for the tests only, and print its path.

export STUDYKIT_WEBNN_BROWSER=$(python tests/webnn_browser.py .cache/webnn)
"""

import io
import sys
import tarfile
from pathlib import Path

import brotli

from studykit.providers.releases import ensure_npm_package

if __name__ == "__main__":
    package_directory = ensure_npm_package("@sparticuz/chromium", "153") / "bin"
    output_directory = Path(sys.argv[1]).resolve()
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "chromium").write_bytes(brotli.decompress((package_directory / "chromium.br").read_bytes()))
    (output_directory / "chromium").chmod(0o755)
    with tarfile.open(
        fileobj=io.BytesIO(brotli.decompress((package_directory / "swiftshader.tar.br").read_bytes()))
    ) as archive:
        archive.extractall(output_directory, filter="data")
    print(output_directory / "chromium")
