"""Check the Rust dependencies against docs/dependencies.md, or print the notices that must go with a binary.

Usage: python scripts/dependencies.py check
       python scripts/dependencies.py notices PACKAGE [FEATURES]
"""

import json
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
DOC = ROOT / "docs/dependencies.md"
LINUX = ["x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"]
NOTICE = re.compile(r"(un)?licen[cs]e|copying|copyright|notice", re.IGNORECASE)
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


def listed(section: str) -> set[str]:
    """The names in the first column of a section's tables."""
    text = DOC.read_text().split(f"\n## {section}\n")[1].split("\n## ")[0]
    return {name for cell in re.findall(r"^\|(.*?)\|", text, re.MULTILINE) for name in re.findall("`(.*?)`", cell)}


def is_allowed(expression: str, allowed: set[str]) -> bool:
    """Evaluates an SPDX expression. Older crates write a slash for OR."""

    def holds(flat: str) -> bool:
        options = (option.split(" AND ") for option in re.split(" OR |/", flat))
        return any(all(name.strip() in allowed | {"yes"} for name in option) for option in options)

    reduced = re.sub(r"\(([^()]*)\)", lambda group: "yes" if holds(group[1]) else "no", expression)
    return holds(expression) if reduced == expression else is_allowed(reduced, allowed)


def unused(package: Package) -> list[str]:
    folder = Path(package["manifest_path"]).parent
    own, everything = ("".join(map(Path.read_text, part.rglob("*.rs"))) for part in (folder / "src", folder))
    return [
        dependency["name"]
        for dependency in package["dependencies"]
        if not re.search(
            rf"\b{dependency['name'].replace('-', '_')}(::| as )", everything if dependency["kind"] else own
        )
    ]


def faults() -> list[str]:
    packages = all_packages()
    ours = [package for package in packages if not package["source"]]
    found = [f"{package['name']} does not use {name}" for package in ours for name in unused(package)]
    allowed, versions = listed("Licences"), defaultdict(set)
    for package in built(packages, "--workspace", "--all-features"):
        versions[package["name"]].add(package["version"])
        if not is_allowed(package["license"] or "", allowed):
            found.append(f"{package['name']} has the licence {package['license']}, which is not allowed")
    direct = {dependency["name"] for package in ours for dependency in package["dependencies"] if dependency["source"]}
    duplicates = {name for name in versions if len(versions[name]) > 1}
    for section, names in [("What each is for", direct), ("Duplicates", duplicates)]:
        found += [f"`{name}` is missing from the section {section!r}" for name in sorted(names - listed(section))]
        found += [f"`{name}` no longer belongs in the section {section!r}" for name in sorted(listed(section) - names)]
    return found


def notices(name: str, features: str = "") -> str:
    """Each text stands once, after the crates that have it. Those of the C libraries within crates count too."""
    entries, owners = [], defaultdict(list)
    for package in built(all_packages(), f"--package={name}", f"--features={features}", "--edges=normal,no-proc-macro"):
        title = f"{package['name']} {package['version']}"
        entries.append(f"{title}: {package['license']}; {package['repository'] or ', '.join(package['authors'])}")
        for path in sorted(Path(package["manifest_path"]).parent.rglob("*")):
            if NOTICE.match(path.name) and path.is_file() and path.suffix != ".rs":
                owners[path.read_text(errors="replace").strip()].append(title)
    opening = (
        "Tokenmill includes Rust's standard library (MIT OR Apache-2.0) and these crates, unchanged. The source code\n"
        "of each is in Rust's package registry under its name and version, and in the repository that is given.\n\n"
    )
    texts = (f"\n\n{'=' * 100}\n{', '.join(dict.fromkeys(titles))}\n\n{text}" for text, titles in owners.items())
    return opening + "\n".join(entries) + "".join(texts)


def main() -> None:
    match sys.argv[1:]:
        case ["check"]:
            sys.exit("\n".join(f"{DOC.relative_to(ROOT)}: {fault}" for fault in faults()) or None)
        case ["notices", name, *features] if len(features) <= 1:
            sys.stdout.buffer.write(f"{notices(name, *features)}\n".encode())
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
