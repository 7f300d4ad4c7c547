"""Builds benchmark corpora of real text from Debian packages.

    python -m benchmarks.corpora OUT_DIR [prose] [code] [cjk] [short] [unseen]

In `short`, each line is a document. Each corpus is a directory of JSON Lines files with
`text` and `source` keys.
Needs only the standard library, dpkg-deb, and `apt-get update` run once.
"""

import gzip
import html
import json
import math
import random
import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path

HELP_LANGUAGES = [
    "en-us",
    "de",
    "es",
    "fi",
    "tr",
    "vi",
    "ru",
    "el",
    "hi",
    "km",
    "ja",
    "ko",
    "zh-cn",
]
PACKAGES_BY_CORPUS = {
    "prose": [
        *["dict-gcide", "dict-wn", "dict-freedict-deu-eng", "debian-handbook"],
        *["python3.11-doc", "postgresql-doc-15"],
        *(f"fortunes-{language}" for language in ["de", "es", "ru", "zh"]),
        *(f"manpages-{language}" for language in ["de", "fr", "ja", "pl", "ru", "uk", "zh"]),
        *(f"libreoffice-help-{language}" for language in HELP_LANGUAGES),
    ],
    "code": ["linux-source-6.1"],
    "cjk": [
        *["libreoffice-help-zh-tw", "gimp-help-ja", "gimp-help-zh-cn", "manpages-ja-dev"],
        *[
            "aptitude-doc-ja",
            "debian-faq-ja",
            "debian-faq-zh-cn",
            "maint-guide-ja",
            "maint-guide-zh-cn",
        ],
        *(f"debian-reference-{language}" for language in ["ja", "zh-cn", "zh-tw"]),
    ],
    "short": ["dict-freedict-eng-deu", "dict-foldoc", "dict-jargon", "dict-freedict-fra-eng"],
    # Reserved for reported results: do not profile or tune on it.
    "unseen": [
        *["golang-1.19-src", "erlang-doc", "perl-doc", "git-doc", "python-django-doc"],
        *(f"gimp-help-{language}" for language in ["de", "fr", "ru"]),
        *(f"libreoffice-help-{language}" for language in ["cs", "hu", "id", "it", "pt-br"]),
        *(f"manpages-{language}" for language in ["es", "it", "nl"]),
    ],
}
FILE_BYTES = 32 << 20
MARKUP = re.compile(r"<(script|style)\b.*?</\1>|<[^>]*>", re.S)
BLANK_LINES = re.compile(r"\n\s*\n")


def iter_package_files(package: str) -> Iterator[tuple[str, bytes]]:
    """Yield each file of a package, extracting source tarballs and gzip files."""
    with tempfile.TemporaryDirectory() as directory:
        run_options = {"check": True, "cwd": directory, "capture_output": True}
        subprocess.run(["apt-get", "download", package], **run_options)
        subprocess.run(["dpkg-deb", "-x", next(Path(directory).glob("*.deb")), "x"], **run_options)
        for path in sorted(Path(directory, "x").rglob("*")):
            if path.is_symlink() or not path.is_file() or path.suffix == ".index":
                continue
            if ".tar." in path.name:
                with tarfile.open(path) as tar:
                    for member in tar:
                        if member.isfile():
                            yield member.name, tar.extractfile(member).read()
            elif path.suffix in (".gz", ".dz"):
                yield path.stem, gzip.decompress(path.read_bytes())
            else:
                yield path.name, path.read_bytes()


def iter_documents(name: str, data: bytes, rng: random.Random) -> Iterator[str]:
    """Yield a file's text; a dictionary is divided at line ends into web-page sizes."""
    if b"\0" in data or name.endswith((".js", ".css", ".svg")):
        return
    text = data.decode(errors="ignore")
    if name.endswith(".html"):
        text = BLANK_LINES.sub("\n\n", html.unescape(MARKUP.sub("", text))).strip()
    if not name.endswith(".dict"):
        yield text
        return
    start = 0
    while start < len(text):
        end = text.find("\n", start + int(rng.lognormvariate(7.6, 1.0))) + 1 or len(text)
        yield text[start:end]
        start = end


def build_corpus(directory: Path, packages: list[str]) -> None:
    rng = random.Random(0)
    lines = [
        json.dumps({"text": text, "source": package}, ensure_ascii=False).encode() + b"\n"
        for package in packages
        for name, data in iter_package_files(package)
        for document in iter_documents(name, data, rng)
        for text in (document.split("\n") if directory.name == "short" else [document])
        if text
    ]
    rng.shuffle(lines)
    total_bytes = sum(map(len, lines))
    file_count = math.ceil(total_bytes / FILE_BYTES)
    directory.mkdir(parents=True, exist_ok=True)
    for file_index in range(file_count):
        (directory / f"{file_index:03}.jsonl").write_bytes(b"".join(lines[file_index::file_count]))
    print(f"{directory}: {len(lines):,} documents, {total_bytes / 1e6:,.0f} MB, {file_count} files")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for corpus in sys.argv[2:] or PACKAGES_BY_CORPUS:
        build_corpus(Path(sys.argv[1], corpus), PACKAGES_BY_CORPUS[corpus])
