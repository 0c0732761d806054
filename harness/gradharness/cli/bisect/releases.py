"""The published releases of a package, as a history to bisect."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from gradharness.cli.bisect.environments import Environments, Pin
from gradharness.cli.bisect.probe import Judgement, Probe
from gradharness.cli.bisect.search import Flip, Judge
from gradharness.cli.bisect.tools import ToolFailed

# These must have matching versions, which their old releases do not declare.
_COMPANIONS = {"jax": ["jaxlib"], "jaxlib": ["jax"]}
# A companion may be uploaded somewhat later than its release.
_UPLOAD_DELAY = timedelta(days=2)

_CONTROL = """\
title: gradharness works on this release
inputs: {x: {shape: [3]}}
code: |
  def f(x):
      return x * x
"""


class Releases:
    noun = "release"

    def __init__(self, package: str, extra: Sequence[str], environments: Environments) -> None:
        requirement = _requirement(package)
        if requirement.specifier or requirement.url or requirement.marker:
            raise ValueError(f"--package takes a name, with extras or without, not {package!r}")
        self._spelling = str(requirement)
        self.name: str = canonicalize_name(requirement.name)
        self._extra = [*_COMPANIONS.get(self.name, []), *(str(_requirement(r)) for r in extra)]
        self._environments = environments

    def label(self, version: str) -> str:
        return f"{self.name} {version}"

    def line(self, good: str, bad: str) -> list[str]:
        """List the releases. uv has no command for that, so it is asked for each next one."""
        first, last = sorted([_version(good), _version(bad)])
        if first == last:
            raise ValueError(f"--good and --bad are the same release, {self.label(good)}")
        for end in (first, last):
            if self._lowest(f"=={end}") is None:
                raise ValueError(f"no release of {self.name} is numbered {end}, for this Python")
        line = [first]
        # ">" would skip the post-releases of a version.
        while (pin := self._lowest(f">={first}", *(f"!={seen}" for seen in line))) and (
            following := Version(pin.version)
        ) < last:
            line.append(following)
        return [str(v) for v in (first, *(v for v in line[1:] if not v.is_prerelease), last)]

    def judge(self, probe: Probe) -> Judge:
        def judge(version: str) -> Judgement:
            skips: dict[str, Judgement] = {}
            for resolve in self._resolutions(version):
                try:
                    python = self._environments.python_with(resolve(), self.name)
                except ToolFailed as error:
                    skips[""] = Judgement("skipped", f"cannot be installed: {error}")
                    continue
                if python not in skips:
                    if (judgement := self._run(probe, python, version)).state != "skipped":
                        return judgement
                    skips[python] = judgement
            return next(iter(skips.values()))

        return judge

    def inside(self, flip: Flip) -> list[str]:
        return []

    def _lowest(self, *specifiers: str) -> Pin | None:
        wanted = self.name + ",".join(specifiers)
        try:
            pins = self._environments.resolve([wanted], "--no-deps", "--resolution=lowest")
        except ToolFailed as error:
            # Anything else, such as an index that does not answer, must not hide releases.
            if "No solution found" in str(error):
                return None
            raise
        if not pins or not Requirement(wanted).specifier.contains(pins[0].version, True):
            found = pins[0] if pins else "nothing"
            raise ValueError(f"uv gave {found} for {wanted}: your uv.toml must not override it")
        return pins[0]

    def _resolutions(self, version: str) -> Iterator[Callable[[], list[Pin]]]:
        """Yield ways to choose dependencies: near those installed, then as at the release date."""
        wanted = [f"{self._spelling}=={version}", *self._extra]

        def at_release_date() -> list[Pin]:
            pin = self._lowest(f"=={version}")
            published = pin.published if pin else None
            cutoff = (
                [f"--exclude-newer={(published + _UPLOAD_DELAY).isoformat()}"] if published else []
            )
            return self._environments.resolve(wanted, *cutoff)

        yield lambda: self._environments.resolve_near_installed(wanted)
        yield at_release_date

    def _run(self, probe: Probe, python: str, version: str) -> Judgement:
        """Judge a release. A failure counts only if a trivial control case passes there.

        If the control fails, the guards may not work on this release, so the cpu is tried.
        """
        target = {"package": self.name, "version": version}
        with tempfile.TemporaryDirectory(prefix="gradharness-control-") as folder:
            file = Path(folder, "control.yaml")
            file.write_text(_CONTROL)
            for device in dict.fromkeys([probe.settings.device, "cpu"]):
                settings = replace(probe.settings, device=device)
                judgement = replace(probe, settings=settings).run(python, Path.cwd(), target)
                if judgement.state == "passes" or judgement.detail.startswith("cannot import"):
                    break
                control = Probe(file, file.stem, probe.backend, replace(settings, fuzz=0))
                if (baseline := control.run(python, file.parent, target)).state == "passes":
                    break
            else:
                return Judgement("skipped", f"gradharness cannot run on it: {baseline.detail}")
        if device == probe.settings.device:
            return judgement
        detail = "; ".join(filter(None, [judgement.detail, "on the cpu, without guards"]))
        return replace(judgement, detail=detail)


def _requirement(text: str) -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement:
        raise ValueError(f"{text!r} does not name a package") from None


def _version(text: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion:
        raise ValueError(f"{text!r} is not a version; to bisect commits, omit --package") from None
