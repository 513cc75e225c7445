"""Download the small packages that a GPU machine without network may lack, for x86-64 Linux.

That machine must have torch, transformers, Triton, pyarrow and pandas. The check unpacks only the wheels that it needs.
"""

import argparse
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Iterable
from importlib.metadata import Distribution, PathDistribution, distributions
from pathlib import Path

from gpu_check import ROOT

try:
    from packaging.requirements import Requirement
    from packaging.tags import sys_tags
    from packaging.utils import canonicalize_name, parse_wheel_filename
except ModuleNotFoundError:
    sys.exit(f"{sys.executable} lacks the package `packaging`. Set PYTHON to the interpreter that has torch.")

FOLDER = ROOT / ".wheels"
_PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
# Too large to carry, or a part of what transformers brings.
_ON_THE_MACHINE = {"torch", "triton", "pyarrow", "pandas", "transformers", "numpy", "huggingface-hub", "safetensors"}
# For the tests, and as peers in the benchmarks.
_TOOLS = {"pytest", "pytest-xdist", "liger-kernel", "trl"}
# pip takes only the tags that are named. glibc 2.28 is the oldest that torch runs on.
_PLATFORMS = ("manylinux1", "manylinux2010", "manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29)))


def wanted() -> list[Requirement]:
    extras = (Requirement(line) for lines in _PROJECT["optional-dependencies"].values() for line in lines)
    return [*map(Requirement, _PROJECT["dependencies"]), *(one for one in extras if one.name in _TOOLS)]


def needs_of(package: Distribution, extras: Iterable[str], python: str) -> list[Requirement]:
    machine = {"python_version": ".".join(python.split(".")[:2]), "python_full_version": python}
    machine |= {"sys_platform": "linux", "platform_system": "Linux", "platform_machine": "x86_64", "os_name": "posix"}
    return [
        need
        for need in map(Requirement, package.requires or ())
        if need.marker is None or any(need.marker.evaluate(machine | {"extra": extra}) for extra in ("", *extras))
    ]


def read_wheels(folder: Path) -> dict[str, tuple[Path, Distribution]]:
    found = {}
    for wheel in sorted(folder.glob("*.whl")):
        (about,) = (entry for entry in zipfile.Path(wheel).iterdir() if entry.name.endswith(".dist-info"))
        package = PathDistribution(about)
        found[canonicalize_name(package.name)] = wheel, package
    return found


def download(python: str, pins: list[Requirement], folder: Path) -> None:
    """A level of dependencies at a time, since pip cannot be told to leave torch out of a download."""
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--disable-pip-version-check", "--no-deps"]
    command += ["--only-binary=:all:", f"--python-version={python}", "--implementation=cp", f"--dest={folder}"]
    command += [f"--platform={name}_x86_64" for name in _PLATFORMS]
    level, present = [*wanted(), *pins], set(_ON_THE_MACHINE)
    while level := [need for need in level if canonicalize_name(need.name) not in present]:
        subprocess.run([*command, *(f"{need.name}{need.specifier}" for need in level)], check=True)
        wheels = read_wheels(folder)
        present |= wheels.keys()
        packages = [(wheels[canonicalize_name(need.name)][1], need.extras) for need in level]
        level = [need for package, extras in packages for need in needs_of(package, extras, python)]


def unpack(folder: Path, site: Path) -> list[str]:
    """Fill `site` with what this interpreter lacks or has in a wrong version. Gives notes for the report."""
    wheels, used, unmet = read_wheels(folder), {}, []
    installed = {canonicalize_name(one.name): one for one in reversed(list(distributions())) if one.name}
    waiting, followed = [("seqshard", need) for need in wanted()], set()
    while waiting:
        asker, need = waiting.pop()
        name = canonicalize_name(need.name)
        if not _meets(installed.get(name), need) and name in wheels and _meets(wheels[name][1], need):
            used[name], installed[name] = wheels[name]
        if not _meets(package := installed.get(name), need):
            unmet.append(f"{asker} needs {need.name}{need.specifier} (found: {package.version if package else 'none'})")
        elif name not in _ON_THE_MACHINE and (key := (name, package.version, *need.extras)) not in followed:
            followed.add(key)
            waiting += [(name, more) for more in needs_of(package, need.extras, platform.python_version())]

    site.mkdir()
    for wheel in used.values():
        _check_tags(wheel)
        shutil.unpack_archive(wheel, site, "zip")
    notes = [f"From wheels: {', '.join(f'{name} {installed[name].version}' for name in sorted(used))}."] * bool(used)
    return notes + [f"**Unmet, and no wheel in {folder} meets it:** {'; '.join(sorted(set(unmet)))}."] * bool(unmet)


def _meets(package: Distribution | None, need: Requirement) -> bool:
    return package is not None and need.specifier.contains(package.version, prereleases=True)


def _check_tags(wheel: Path) -> None:
    if parse_wheel_filename(wheel.name)[3].isdisjoint(sys_tags()):
        python = f"{sys.version_info.major}.{sys.version_info.minor}"
        raise ValueError(
            f"{wheel.name} is not for Python {python} on this machine. On a connected one, run "
            f"`scripts/gpu_check.sh wheels --python {python}`."
        )


def main() -> int:
    parser = argparse.ArgumentParser("scripts/gpu_check.sh wheels", description=__doc__)
    parser.add_argument("--python", required=True, metavar="3.N", help="the GPU machine's version")
    parser.add_argument("--wheels", type=Path, default=FOLDER, metavar="FOLDER", help="default: .wheels")
    parser.add_argument(
        "pins", nargs="*", type=Requirement, metavar="REQUIREMENT", help="another version or package: datasets==5.0.0"
    )
    options = parser.parse_args()
    if not re.fullmatch(r"3\.\d+(\.\d+)?", options.python):
        parser.error(f"--python is a version such as 3.12, not {options.python}.")
    with tempfile.TemporaryDirectory() as name:
        try:
            download(options.python, options.pins, Path(name))
        except subprocess.CalledProcessError:
            sys.exit(f"pip could not download all wheels, so {options.wheels} is unchanged.")
        options.wheels.mkdir(parents=True, exist_ok=True)
        for old in options.wheels.glob("*.whl"):
            old.unlink()
        sizes = [Path(shutil.move(wheel, options.wheels)).stat().st_size for wheel in Path(name).glob("*.whl")]
    print(f"{options.wheels} holds {len(sizes)} wheels, {sum(sizes) / 2**20:.1f} MiB. Copy it with the working tree.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
