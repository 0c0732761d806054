from pathlib import Path

import pytest
from ruamel.yaml import YAML

from gradharness.cases.schema.case import json_schema


@pytest.fixture
def validator():
    from jsonschema import Draft202012Validator  # A GPU machine need not have it.

    Draft202012Validator.check_schema(json_schema())
    return Draft202012Validator(json_schema())


@pytest.fixture
def everything():
    return YAML(typ="safe", pure=True).load(Path(__file__).with_name("everything.yaml"))


def test_editors_accept_every_key_with_a_matrix_and_without(validator, everything):
    validator.validate(everything | {"timeout": "$seconds"})
    del everything["matrix"], everything["name"]
    validator.validate(everything)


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
def test_editors_mark_mistakes(validator, everything, change):
    del everything["matrix"]
    assert not validator.is_valid(everything | change)
