"""Checks on save and load: user functions, embedded code and corrupt files."""

import json
import os
from hashlib import sha256

import numpy as np
import pytest
from saved_fit_cases import FIT_CASES, create_frame, damped, weibull

import pplglm as pg

pytestmark = pytest.mark.filterwarnings("ignore:The file contains no code")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fit.json"


def modify_saved_fit(path, modify_content):
    """Apply `modify_content` to the saved fit, and recompute the file's checksum."""
    document = json.loads(path.read_bytes())
    modify_content(document["fit"])
    text = json.dumps(document["fit"], sort_keys=True, separators=(",", ":"))
    path.write_text(json.dumps(document | {"sha256": sha256(text.encode()).hexdigest()}))


@pytest.mark.parametrize(
    ("original_function", "different_function"),
    [
        (lambda k: np.where(k > 3, "hi", "lo"), lambda k: np.where(k > 3, "lo", "hi")),
        (lambda k: k.map({0: 1, 1: 5, 2: 2, 3: 9, 4: 0, 5: 3}), lambda k: 1.0 * k),
        (lambda k: np.minimum(k, 4), lambda k: np.minimum(k, 4.5)),
    ],
)
def test_load_raises_if_user_function_differs(original_function, different_function, path):
    pg.linear("y ~ original_function(site)", create_frame()).save(path)
    assert pg.load(path, {"original_function": original_function})
    with pytest.raises(pg.DataError, match="does not give"):
        pg.load(path, {"original_function": different_function})


def test_save_lists_user_functions_and_load_verifies_them(path):
    with pytest.warns(UserWarning, match="'damped', 'weibull'") as caught:
        FIT_CASES["own_code"](create_frame()).save(path)
    assert caught[0].filename == __file__
    for functions, message in (
        ({"damped": damped}, "user-defined 'weibull'"),
        ({"damped": np.sin, "weibull": weibull}, "does not give the values"),
        ({"damped": damped, "weibull": lambda eta: weibull(2 * eta)}, "not the likelihood"),
    ):
        with pytest.raises(pg.DataError, match=message):
            pg.load(path, functions)


def test_failed_save_preserves_existing_file(path, monkeypatch):
    path.write_text("old")
    with pytest.raises(pg.DataError, match="cannot be saved"):
        pg.linear("y ~ x.apply(lambda v: v**2)", create_frame()).save(path)

    def raise_disk_full(_):
        raise OSError(28, "No space left")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        pg.linear("y ~ x", create_frame()).save(path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


@pytest.mark.parametrize(
    "code",
    [
        "open({marker_path!r}, 'w')",
        "__import__('os').mkdir({marker_path!r})",
        "np.save({marker_path!r}, 1)",
        "Q('x').to_csv({marker_path!r})",
        "Q('x').apply('to_csv', path_or_buf={marker_path!r})",
        "Q('x').map(lambda v: open({marker_path!r}, 'w'))",
        "log.__globals__['np'].save({marker_path!r}, 1)",
        "[np][0].save({marker_path!r}, 1)",
        "[open({marker_path!r}, 'w') for _ in 'a']",
    ],
)
def test_code_in_saved_file_raises_without_executing(code, path):
    pg.linear("y ~ log(x)", create_frame()).save(path)
    code = code.format(marker_path=str(path.with_name("marker")))
    modify_saved_fit(path, lambda fit: fit["columns"]["factors"][0].update(code=code))
    with pytest.raises(pg.DataError, match="Do not trust"):
        pg.load(path).predict(create_frame())
    assert list(path.parent.iterdir()) == [path]


def test_code_inside_backticks_is_not_executed(path):
    pg.linear("y ~ log(x)", create_frame()).save(path)
    marker_path = str(path.with_name("marker"))
    code = f'(log(Q("x")), #`\n"""`\nopen({marker_path!r}, "w"), #"""\n)[0]'
    modify_saved_fit(path, lambda fit: fit["columns"]["factors"][0].update(code=code))
    pg.load(path).predict(create_frame())
    assert list(path.parent.iterdir()) == [path]


def test_unknown_builtin_family_asks_for_an_upgrade(path):
    pg.linear("y ~ x", create_frame()).save(path)
    modify_saved_fit(path, lambda fit: fit["family"].update(name="future"))
    with pytest.raises(pg.DataError, match="no 'future' family"):
        pg.load(path).predict(create_frame())


def test_corrupt_or_newer_format_file_raises(path):
    (fit := pg.linear("y ~ x", create_frame())).save(path)
    text = path.read_text()
    for invalid_text, message in (
        (text[:-40], "truncated"),
        ("", "truncated"),
        ("[1]", "not a saved fit"),
        (text.replace(repr(float(fit.coef.x)), "0.5"), "altered"),
        (text.replace('"pplglm_format": ', '"pplglm_format": 9'), "newer"),
    ):
        path.write_text(invalid_text)
        with pytest.raises(pg.DataError, match=message):
            pg.load(path)
    path.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert str(pg.load(path)) == str(fit)
    modify_saved_fit(path, lambda content: content.pop("centring"))
    with pytest.raises(pg.DataError, match="does not match the format"):
        pg.load(path)
