"""The commits of a git repository, as a history to bisect. All work is in a scratch clone."""

import os
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from gradharness.cli.bisect.probe import Judgement, Probe
from gradharness.cli.bisect.search import Flip, Judge
from gradharness.cli.bisect.tools import ToolFailed, call

# The settings that say where to fetch from, and how. A partial clone needs them for a checkout.
_REMOTE_SETTINGS = r"(remote|http|credential|url)\.|core\.sshcommand|extensions\.partialclone"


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
        # In a git hook, these would point the clone's commands at the user's repository.
        local = call("git", "rev-parse", "--local-env-vars").split()
        self._env = {name: value for name, value in os.environ.items() if name not in local}
        self._make_clone()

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
        """Return the commits of the merged branch, if the flip is at a merge."""
        parents = self._git("rev-parse", f"{flip.after}^@").split()
        if flip.skipped or len(parents) != 2:
            return []
        (branch,) = set(parents) - {flip.before}
        try:
            return self._path(self._git("merge-base", flip.before, branch), branch)
        except ToolFailed:  # unrelated histories
            return []

    def judge(self, probe: Probe) -> Judge:
        # Untracked Python files may be helpers of the case, so every commit gets them.
        untracked = self._git("ls-files", "-z", "--others", "--exclude-standard", "*.py")
        helpers = [self._tree / name for name in untracked.split("\0") if name]
        import_path = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
        target = {"tree": str(self._tree), "clone": str(self._clone)}

        def judge(commit: str) -> Judgement:
            self._check_out(commit)
            for helper in helpers:
                if not self._in_clone(helper).exists():
                    self._copy_in(helper)
            if self._setup is not None:
                try:
                    call("sh", "-c", self._setup, folder=self._clone, env=self._env)
                except ToolFailed as error:
                    return Judgement("skipped", f"--setup failed: {str(error)[-200:]}")
            inside = probe.file.is_relative_to(self._tree)
            fixed = replace(probe, file=self._copy_in(probe.file)) if inside else probe
            folder = self._in_clone(Path.cwd().resolve())
            self._make_folder(folder)
            return fixed.run(sys.executable, folder, target, import_path)

        return judge

    def _make_clone(self) -> None:
        """Make a repository that shares the user's objects, and fetches any that are missing.

        `git clone --shared` cannot, as it drops a partial clone's remotes and copies a shallow one.
        """
        ours = self._clone / ".git"
        theirs = self._tree / self._git("rev-parse", "--git-common-dir")
        hashes = self._git("rev-parse", "--show-object-format")
        self._git("init", "--quiet", f"--object-format={hashes}", str(self._clone))
        (ours / "objects/info/alternates").write_bytes(os.fsencode(theirs / "objects"))
        if (theirs / "shallow").exists():
            shutil.copy(theirs / "shallow", ours)
        for setting in self._git("config", "--local", "--includes", "--list", "-z").split("\0"):
            if re.match(_REMOTE_SETTINGS, setting):
                self._git_in_clone("config", "--add", *setting.split("\n", 1))
        # A build may take its version number from the tags.
        tags = self._git("for-each-ref", "--format=create %(refname) %(objectname)", "refs/tags")
        self._git_in_clone("update-ref", "--stdin", given=tags and f"{tags}\n")

    def _check_out(self, commit: str) -> None:
        self._git_in_clone("checkout", "--quiet", "--force", "--detach", self._commit(commit))
        # This removes bytecode too, which Python trusts if the size and the time stamp match.
        self._git_in_clone("clean", "--quiet", "-xdff")

    def _in_clone(self, path: Path) -> Path:
        return self._clone / path.relative_to(self._tree)

    def _copy_in(self, file: Path) -> Path:
        copy = self._in_clone(file)
        self._make_folder(copy.parent)
        copy.unlink(missing_ok=True)  # It may be a link.
        return shutil.copyfile(file, copy)

    def _make_folder(self, folder: Path) -> None:
        """Create a folder in the clone, in place of any link that would lead a write out of it."""
        for path in reversed([folder, *folder.parents]):
            if path.is_relative_to(self._clone) and not path.resolve().is_relative_to(self._clone):
                path.unlink()
        folder.mkdir(parents=True, exist_ok=True)

    def _commit(self, revision: str) -> str:
        try:
            return self._git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        except ToolFailed:
            raise ValueError(
                f"{revision!r} is not a commit of {self._tree}; to bisect releases, give --package"
            ) from None

    def _path(self, ancestor: str, descendant: str) -> list[str]:
        """Return a path between two commits that prefers first parents, or [] if there is none."""
        listing = self._git("rev-list", "--ancestry-path", "--parents", f"{ancestor}..{descendant}")
        parents = {commit: rest for commit, *rest in map(str.split, listing.splitlines())}
        path = [descendant] if descendant in parents else []
        while path and path[-1] != ancestor:
            path.append(next(p for p in parents[path[-1]] if p in parents or p == ancestor))
        return path[::-1]

    def _git_in_clone(self, *arguments: str, given: str = "") -> None:
        no_hooks = ("-c", f"core.hooksPath={os.devnull}")
        call("git", *no_hooks, *arguments, folder=self._clone, env=self._env, given=given)

    def _git(self, *arguments: str) -> str:
        return call("git", *arguments, folder=self._tree, env=self._env).rstrip("\n")
