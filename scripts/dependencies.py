"""Prints the notices that must go with a binary.

Usage: python scripts/dependencies.py notices PACKAGE [FEATURES]
"""

import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
LINUX = ["x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"]
NOTICE = re.compile(r"(un)?licen[cs]e|copying|copyright|notice", re.IGNORECASE)
GRIDS_LICENCE = ROOT / "crates/model/src/weights/gguf/grids.LICENSE"
Package = dict[str, Any]


def cargo(*words: str) -> str:
    return subprocess.check_output(["cargo", *words, "--locked", "--quiet"], cwd=ROOT, text=True)


def all_packages() -> list[Package]:
    platforms = [f"--filter-platform={target}" for target in LINUX]
    return json.loads(cargo("metadata", "--format-version=1", "--all-features", *platforms))["packages"]


def built(packages: list[Package], *selection: str) -> list[Package]:
    """Those from outside that a build uses. The metadata also lists some that no feature turns on."""
    tree = cargo("tree", "--prefix=none", *(f"--target={target}" for target in LINUX), *selection)
    used = set(re.findall(r"^(\S+) v(\S+)", tree, re.MULTILINE))
    return [package for package in packages if package["source"] and (package["name"], package["version"]) in used]


def notices(name: str, features: str = "") -> str:
    """Each text stands once, after the crates that have it. Those of the C libraries within crates count too."""
    entries, owners = [], defaultdict(list)
    for package in built(all_packages(), f"--package={name}", f"--features={features}", "--edges=normal,no-proc-macro"):
        title = f"{package['name']} {package['version']}"
        entries.append(f"{title}: {package['license']}; {package['repository'] or ', '.join(package['authors'])}")
        for path in sorted(Path(package["manifest_path"]).parent.rglob("*")):
            if NOTICE.match(path.name) and path.is_file() and path.suffix != ".rs":
                owners[path.read_text(errors="replace").strip()].append(title)
    owners[GRIDS_LICENCE.read_text().strip()].append("The IQ grids of ggml")
    opening = (
        "Tokenmill includes Rust's standard library (MIT OR Apache-2.0) and these crates, unchanged. The source code\n"
        "of each is in Rust's package registry under its name and version, and in the repository that is given.\n\n"
    )
    texts = (f"\n\n{'=' * 100}\n{', '.join(dict.fromkeys(titles))}\n\n{text}" for text, titles in owners.items())
    return opening + "\n".join(entries) + "".join(texts)


def main() -> None:
    match sys.argv[1:]:
        case ["notices", name, *features] if len(features) <= 1:
            sys.stdout.buffer.write(f"{notices(name, *features)}\n".encode())
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
