"""Bisecting a git history in a scratch clone. The user's repository is only ever read."""

import os
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from gradharness.cli.bisect.probe import Judgement, Probe
from gradharness.cli.bisect.search import Flip, Judge
from gradharness.cli.bisect.tools import ToolFailed, call


class Commits:
    noun = "commit"

    def __init__(self, scratch: Path, setup: str | None) -> None:
        try:
            self._tree = Path(call("git", "rev-parse", "--show-toplevel").rstrip("\n")).resolve()
        except ToolFailed:
            raise ValueError(
                f"{Path.cwd()} is not in a git repository; to bisect releases, give --package"
            ) from None
        self._clone = scratch.resolve() / self._tree.name
        self._setup = setup
        # Set in a git hook, these would point the clone's commands at the user's repository.
        local = call("git", "rev-parse", "--local-env-vars").split()
        self._env = {name: value for name, value in os.environ.items() if name not in local}
        self._git("clone", "--quiet", "--shared", "--no-checkout", ".", str(self._clone))

    def label(self, commit: str) -> str:
        return self._git("log", "-1", "--no-show-signature", "--format=%h %s", commit, "--")

    def line(self, good: str, bad: str) -> list[str]:
        first, last = self._commit(good), self._commit(bad)
        if first == last:
            raise ValueError(f"--good and --bad are the same commit, {self.label(first)}")
        if line := self._path(first, last) or self._path(last, first):
            return line
        raise ValueError(
            f"neither of {good} and {bad} descends from the other: bisect between one of them and "
            "their `git merge-base`"
        )

    def inside(self, flip: Flip) -> list[str]:
        """The branch that a merge brought in, if the flip is at a merge."""
        parents = self._git("rev-parse", f"{flip.after}^@").split()
        if flip.skipped or len(parents) != 2:
            return []
        (branch,) = set(parents) - {flip.before}
        try:
            return self._path(self._git("merge-base", flip.before, branch), branch)
        except ToolFailed:  # unrelated histories
            return []

    def judge(self, probe: Probe) -> Judge:
        # A case or a helper that is not committed yet is part of the test, at every commit.
        untracked = self._git("ls-files", "-z", "--others", "--exclude-standard", "*.py")
        helpers = [self._tree / name for name in untracked.split("\0") if name]
        import_path = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
        orders = {"tree": str(self._tree), "clone": str(self._clone)}

        def judge(commit: str) -> Judgement:
            self._check_out(commit)
            for helper in helpers:
                if not self._twin(helper).exists():
                    self._copy_in(helper)
            if self._setup is not None:
                try:
                    call("sh", "-c", self._setup, folder=self._clone, env=self._env)
                except ToolFailed as error:
                    return Judgement("skipped", f"--setup failed: {str(error)[-200:]}")
            inside = probe.file.is_relative_to(self._tree)
            fixed = replace(probe, file=self._copy_in(probe.file)) if inside else probe
            folder = self._twin(Path.cwd().resolve())
            folder.mkdir(parents=True, exist_ok=True)
            return fixed.run(sys.executable, folder, orders, import_path)

        return judge

    def _check_out(self, commit: str) -> None:
        in_clone = ("-C", str(self._clone), "-c", f"core.hooksPath={os.devnull}")
        self._git(*in_clone, "checkout", "--quiet", "--force", "--detach", commit)
        # Also bytecode, which Python would trust for a file of the same size and second.
        self._git(*in_clone, "clean", "--quiet", "-xdff")

    def _twin(self, path: Path) -> Path:
        return self._clone / path.relative_to(self._tree)

    def _copy_in(self, file: Path) -> Path:
        twin = self._twin(file)
        twin.parent.mkdir(parents=True, exist_ok=True)
        twin.unlink(missing_ok=True)  # never write through a link
        return shutil.copyfile(file, twin)

    def _commit(self, revision: str) -> str:
        try:
            return self._git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        except ToolFailed:
            raise ValueError(
                f"{revision!r} is not a commit of {self._tree}; to bisect releases, give --package"
            ) from None

    def _path(self, ancestor: str, descendant: str) -> list[str]:
        """From one to the other, by first parents where they lead there; empty if nothing does."""
        listing = self._git("rev-list", "--ancestry-path", "--parents", f"{ancestor}..{descendant}")
        parents = {commit: rest for commit, *rest in map(str.split, listing.splitlines())}
        path = [descendant] if descendant in parents else []
        while path and path[-1] != ancestor:
            path.append(next(p for p in parents[path[-1]] if p in parents or p == ancestor))
        return path[::-1]

    def _git(self, *arguments: str) -> str:
        return call("git", *arguments, folder=self._tree, env=self._env).rstrip("\n")
