"""The links, files, flags and variables that the docs name exist, and the generated pages are fresh."""

import re
import subprocess
import sys

from harness import ROOT, run

PAGES = {path: path.read_text() for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]}
SOURCES = [*ROOT.glob("crates/*/src/**/*.rs"), *ROOT.glob("python/**/*.py")]
# Flags of cargo, docker, lm-eval, mpirun and vllm-router, and a placeholder.
FOREIGN_FLAGS = {
    "--features",
    "--gpus",
    "--out",
    "--entrypoint",
    "--init",
    "--allow-run-as-root",
    "--cb-",
    "--flag",
    "--ignored",
    "--include_path",
    "--model_args",
    "--no-",
}
LOADERS = ["serve", "run-batch", "bench-throughput"]
FLAG = r"(?<![\w-])--[\w-]+"


def prose(text):
    return re.sub(r"(?s)```.*?```", "", text)


def spans(text):
    return re.findall(r"`([^`]+)`", prose(text))


def anchors(text):
    headings = re.findall(r"(?m)^#+ (.*)", prose(text))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    broken, listed = [], set()
    for page, text in PAGES.items():
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(text)):
            target = (page.parent / file).resolve() if file else page.resolve()
            if not target.exists() or (anchor and anchor not in anchors(target.read_text())):
                broken.append(f"{page.relative_to(ROOT)}: {file}#{anchor}")
            if page == ROOT / "README.md":
                listed.add(target)
    assert not broken
    assert not {page.resolve() for page in PAGES if page.name != "README.md"} - listed


def test_files_and_the_functions_in_them_exist():
    text = "\n".join(PAGES.values())
    paths = re.findall(r"(?<![\w/.-])(?:crates|scripts|benchmarks|tests|examples)/[\w./-]*\w", text)
    assert paths
    assert not [path for path in paths if not (ROOT / path).exists()]

    tour = PAGES[ROOT / "docs/internals/architecture.md"]
    short_paths = [span for span in spans(tour) if re.match(r"\w+/(src|tests)\b", span)]
    assert not [path for path in short_paths if not (ROOT / "crates" / path).exists()]

    placed = re.findall(r"`\w+::([a-z_]+)` in\s`([^`]+)`", tour)
    assert len(placed) == len(re.findall(r"`\w+::[a-z_]+`", tour)) > 0, "a function is named without its file"
    assert not [name for name, file in placed if not re.search(rf"\bfn {name}\b", (ROOT / "crates" / file).read_text())]


def test_flags_are_in_the_help_or_accepted_without_being_shown():
    commands = re.findall(r"(?m)^  (?!help)([a-z][\w-]+)  ", run("--help").stdout)
    helps = "".join(run(*command.split(), "--help").stdout for command in [*commands, "bench rollout"])
    text = "\n".join(PAGES.values())
    lines = re.findall(r"(?m)^(?:\S+/)?tokenmill (.*)", text.replace("\\\n", ""))
    lines += [span for span in spans(text) if span.startswith(("--", "tokenmill "))]
    others = {*re.findall(FLAG, " ".join(lines))} - {*re.findall(FLAG, helps)} - FOREIGN_FLAGS

    def is_unknown(flag):
        return all("unexpected argument" in run(command, flag, "--help").stderr for command in LOADERS)

    assert is_unknown("--unheard-of")
    assert not [flag for flag in others if is_unknown(flag)]


def test_a_wheel_with_features_keeps_the_extension():
    """Features given to maturin replace those of pyproject.toml."""
    lists = re.findall(r"(?:build-args|MATURIN_PEP517_ARGS)=.--features ([\w,]+)", "\n".join(PAGES.values()))
    assert lists
    assert not [features for features in lists if "extension" not in features.split(",")]


def test_variables_are_read():
    """vLLM's own, which we ignore, are only on the page of differences."""
    code = "".join(
        path.read_text() for path in [*SOURCES, *ROOT.glob("crates/*/tests/**/*.rs"), *ROOT.glob("tests/*.py")]
    )
    text = "".join(text for page, text in PAGES.items() if page.name != "vllm-differences.md")
    named = set(re.findall(r"\b(?:VLLM|TOKENMILL|HF)_[A-Z_]+\b", text))
    assert named
    assert not {name for name in named if f'"{name}"' not in code}


def test_the_generated_pages_are_fresh():
    subprocess.run([sys.executable, ROOT / "scripts/generate_reference.py", "--check"], check=True)
