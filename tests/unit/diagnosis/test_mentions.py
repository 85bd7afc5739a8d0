"""Finding the file that an error message names."""

import pytest

from launcher.diagnosis.evidence import Error
from launcher.diagnosis.failure import mentions
from launcher.diagnosis.failure.causes import Failure


@pytest.mark.parametrize(
    ("message", "path"),
    [
        ("FileNotFoundError: No such file or directory: model.safetensors", "model.safetensors"),
        ("FileNotFoundError: data/a.txt not found.", "data/a.txt"),
        ("RuntimeError: Parent directory out does not exist.", "out"),
        ("ValueError: The provided filename /m/a.pt does not exist", "/m/a.pt"),
        ('OSError: Not found: "tok.model": No such file or directory Error #2', "tok.model"),
        (
            "OSError: Can't load tokenizer for '/models/a'. If you were trying https://a.example/b",
            "/models/a",
        ),
        ("FileNotFoundError: [Errno 2] Unable to open file (name = 'a b.h5', errno = 2)", "a b.h5"),
        ("cat: data/a.txt: No such file or directory", "data/a.txt"),
        ("KeyError: 'data/a.txt'", None),
        ("ValueError: split 'data' not found", None),
    ],
)
def test_libraries_word_a_missing_file_in_many_ways(message, path):
    found = mentions.missing_files(Failure(0, 0.0, None, Error(message), details=message))
    assert found == ([path] if path else [])
