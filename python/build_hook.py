"""Builds the drop-in driver and the `relight` program with Cargo, for the wheel."""

import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

BUILD = "cargo build --release --locked -p relight -p relight-dropin"
PRODUCTS = "relight", "librelight_dropin.so"


class NativeFiles(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if sys.platform != "linux" or platform.libc_ver()[0] != "glibc":
            sys.exit("relight's Python package needs Linux with glibc")
        if not shutil.which("cargo"):
            sys.exit("building relight needs Rust's cargo; get it from https://rustup.rs")
        native = Path(self.root, "python/relight/_native")
        shutil.rmtree(native, ignore_errors=True)
        native.mkdir()
        for product in self.build_products():
            shutil.copy(product, native)
        # The files use no part of Python. They are linked with this machine's libraries, so the tag
        # promises nothing about others. `.ci/release` builds the wheel that does.
        build_data["tag"] = f"py3-none-linux_{platform.machine()}"
        build_data["pure_python"] = False

    def build_products(self) -> list[Path]:
        command = [*BUILD.split(), "--message-format=json-render-diagnostics"]
        messages = subprocess.check_output(command, cwd=self.root).splitlines()
        files = (Path(name) for line in messages for name in json.loads(line).get("filenames", ()))
        return [file for file in files if file.name in PRODUCTS]
