"""Other commits of Arbor, to time beside this one in the same run."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]


@dataclass(frozen=True)
class Release:
    name: str
    folder: Path

    @property
    def wrapper(self) -> list[str]:
        """The start of a command that imports this release's package, as do the command's children."""
        return ["env", "-C", str(self.folder), f"PYTHONPATH={self.folder}"]


THIS = Release("now", REPOSITORY)


def checked_out(commit: str, scratch: Path) -> Release:
    (folder := scratch / "releases" / commit).mkdir(parents=True)
    archive = subprocess.run(["git", "archive", commit], cwd=REPOSITORY, stdout=subprocess.PIPE, check=True)
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
    return Release(commit, folder)
