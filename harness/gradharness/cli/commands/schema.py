"""Print the JSON Schema of a case file, for editors."""

import argparse
import json


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Save it, and start a case with: # yaml-language-server: $schema=FILE"


def main(args: argparse.Namespace) -> int:
    from gradharness.cases.schema.case import json_schema

    print(json.dumps(json_schema(), indent=2))
    return 0
