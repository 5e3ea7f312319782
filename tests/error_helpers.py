"""Capture error messages, for tests that check several phrases of one message."""

import pytest

import pplglm as pg


def capture_error_message(fit_function, *args, **keywords):
    with pytest.raises(pg.Error) as error_info:
        fit_function(*args, **keywords)
    return str(error_info.value)
