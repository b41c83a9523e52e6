import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from fastnlp_ds.config import files
from fastnlp_ds.config.files import read_config

MEANT = {"optimizer": {"params": {"lr": 1e-5}}, "size": 5e8, "path": "a#b//c"}
JSON = """{
  // 学习率, "quoted"
  "optimizer": {"params": {"lr": 1e-5,},},  # it's a comment
  /* two
     lines */ "size": 5e8,
  "path": "a#b//c",
}
"""
YAML = """# 学习率
optimizer:
  params: {lr: 1e-5}
size: 5.0e8
path: a#b//c
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize(
    ("name", "text"), [("a.json", JSON), ("a.yml", YAML), ("a.YAML", YAML)], ids=["json", "yml", "yaml"]
)
def test_files_read_as_meant(tmp_path, name, text, encoding, newline):
    (tmp_path / name).write_text(text, encoding, newline=newline)
    assert read_config(str(tmp_path / name)) == MEANT


@pytest.mark.parametrize("encoding", ["utf-16-le", "gbk"])
@pytest.mark.parametrize(("name", "text"), [("a.json", JSON), ("a.yml", YAML)], ids=["json", "yml"])
def test_another_encoding_is_never_guessed(tmp_path, name, text, encoding):
    (tmp_path / name).write_text(text, encoding)
    with pytest.raises(ValueError, match="Save it as UTF-8"):
        read_config(tmp_path / name)


@given(
    st.dictionaries(
        st.text("ab#/*\"'\\ é", max_size=5), st.text("ab#/*\"'\\ é\n", max_size=8) | st.floats(-1e9, 1e9), min_size=1
    )
)
def test_comment_marks_inside_strings_are_kept(tmp_path_factory, config):
    folder = tmp_path_factory.mktemp("config")
    (folder / "a.json").write_text(json.dumps(config, indent=1))
    (folder / "a.yaml").write_text(yaml.safe_dump(config))
    assert read_config(folder / "a.json") == read_config(folder / "a.yaml") == config


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{\n"a": 1\n"b": 2}', 'line 3.*\n.*"b": 2'),
        ("a.json", '{"a": 1,\n"b": 1,\n"a": 2}', "line 3.*Duplicate"),
        ("a.yaml", "a: 1\nb: c: d\n", "line 2"),
        ("a.yaml", "a: 1\nb: 1\na: 2\n", "line 3: duplicate key 'a'"),
        ("a.yaml", "a: 1\nb: 2024-13-45\n", "line 2: month .* put it in quotes"),
        pytest.param("a.json", '{"a": 1,\n' + "/* " * 20_000, r"line 2: this /\* is never closed", id="comments"),
        pytest.param("a.json", '{\n"a": "' + '\\"' * 1000, "line 2: Unexpected end", id="double quotes"),
        pytest.param("a.json", "{\n'a': '" + "\\'" * 1000, "line 2: Unexpected end", id="single quotes"),
        ("a.json", "[1]", "must hold keys and values"),
        ("a.json", "", "must hold keys and values"),
    ],
)
def test_a_broken_file_names_the_line(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(ValueError, match=message):
        read_config(tmp_path / name)


@pytest.mark.parametrize(("name", "dump"), [("a.json", json.dumps), ("a.yaml", yaml.safe_dump), ("b.yaml", json.dumps)])
def test_json_and_yaml_have_the_limits_that_the_error_gives(tmp_path, monkeypatch, name, dump):
    def read(config):
        (tmp_path / name).write_text(dump(config))
        return read_config(tmp_path / name)

    monkeypatch.setattr(files, "_MOST_VALUES", 50)
    deepest, fullest = 1, {f"key{number}": number for number in range(50)}
    for level in range(20):
        deepest = [deepest] if level == 5 else {"a": deepest}
    assert read(deepest) == deepest and read(fullest) == fullest
    for config in ({"a": deepest}, fullest | {"more": 1}):
        with pytest.raises(ValueError, match="50 values and 20 levels"):
            read(config)


def test_a_yaml_merge_adds_no_level(tmp_path):
    (tmp_path / "a.yaml").write_text("base: &base {x: 1}\na: " + "{a: " * 18 + "{<<: [*base]}" + "}" * 18)
    assert "{'x': 1}" + "}" * 19 in repr(read_config(tmp_path / "a.yaml"))


def test_a_missing_file_suggests_its_neighbour(tmp_path):
    (tmp_path / "zero.json").write_text("{}")
    with pytest.raises(FileNotFoundError, match="Did you mean 'zero.json'"):
        read_config(tmp_path / "zeor.json")
