from pathlib import Path

import pytest
from jsonschema import Draft202012Validator
from ruamel.yaml import YAML

from gradharness.cases.schema import json_schema

VALIDATOR = Draft202012Validator(json_schema())


@pytest.fixture
def everything():
    return YAML(typ="safe", pure=True).load(Path(__file__).with_name("everything.yaml"))


def test_editors_accept_every_key_with_a_matrix_and_without(everything):
    Draft202012Validator.check_schema(VALIDATOR.schema)
    VALIDATOR.validate(everything | {"timeout": "$seconds"})
    del everything["matrix"], everything["name"]
    VALIDATOR.validate(everything)


@pytest.mark.parametrize(
    "change",
    [
        {"titel": "t"},
        {"titel": "t", "matrix": {"a": [1]}},
        {"inputs": {"x": {"shpe": [1]}}},
        {"inputs": {"x": {"shape": [1], "dtype": "float8"}}},
        {"allow": {"transfer": "some"}},
        {"origin": {}},
    ],
)
def test_editors_mark_mistakes(everything, change):
    del everything["matrix"]
    assert not VALIDATOR.is_valid(everything | change)
