from pathlib import Path

import pytest

import specjax
from specjax import SpecjaxError


@pytest.mark.parametrize("url", ["s3://bucket/out", Path("gs://bucket/out")])
def test_a_url_never_becomes_a_local_folder(tiny, tmp_path, monkeypatch, no_compilation, url):
    monkeypatch.chdir(tmp_path)
    for command in (
        lambda: specjax.train(tiny, url),
        lambda: specjax.train(tiny, "out", data=url),
        lambda: specjax.extract(tiny, ["Hi"], url, layers=[1]),
        lambda: specjax.bench(tiny, ["Hi"], output=url),
        lambda: specjax.batch(tiny, "in.jsonl", Path(url) / "out.jsonl"),
    ):
        with pytest.raises(SpecjaxError, match="is a URL"):
            command()
    assert not list(tmp_path.iterdir())
