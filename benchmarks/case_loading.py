"""Loading 1,000 and 10,000 cases, cold and cached, beside parsing them with ruamel.yaml alone."""

import tempfile
import time
from pathlib import Path

from ruamel.yaml import YAML

from gradharness.cases.loading import load_file

CASE = """\
title: Case {number}
dims: {{n: 4, batch: {{default: 3, min: 0, max: 64}}}}
inputs:
  x: {{shape: [batch, 2*n]}}
  layer:
    struct: dataclass
    fields:
      scale: {{shape: [2*n], range: [0.5, 2]}}
      axis: {{const: -1}}
code: |
  def f(x, layer):
      return xp.sum(x * layer.scale**{number}, axis=layer.axis)
"""


def seconds(load, files):
    started = time.process_time()
    for file in files:
        load(file)
    return time.process_time() - started


def main():
    for count in (1_000, 10_000):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            files = [folder / f"case_{number}.yaml" for number in range(count)]
            for number, file in enumerate(files):
                file.write_text(CASE.format(number=number))
            cold, cached = (
                seconds(lambda file: load_file(file, file.parent / "cache")[0].name, files)
                for _ in range(2)
            )
            peer = seconds(YAML(typ="safe", pure=True).load, files)
        print(f"{count:6,} files: cold {cold:.2f} s, cached {cached:.2f} s, ruamel {peer:.2f} s")


if __name__ == "__main__":
    main()
