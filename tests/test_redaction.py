import pickle

import pytest

from raytune_llm.errors import UserError, redact, without_secrets


@pytest.mark.parametrize(
    ("given", "shown", "stored"),
    [
        ("s3://KEY:hush@b/rows.jsonl", "s3://***@b/rows.jsonl", "s3://b/rows.jsonl"),
        ("s3://KEY:7/hu+sh@b/rows.jsonl", "s3://***@b/rows.jsonl", "s3://b/rows.jsonl"),
        ("http://me:hu@sh@host:80/v1", "http://***@host:80/v1", "http://host:80/v1"),
        ("https://hush@host/v1", "https://***@host/v1", "https://host/v1"),
        ("file:///a.csv?token=hush", "file:///a.csv?token=***", "file:///a.csv"),
        ("s3://b/a?token=hu.sh,c.csv", "s3://b/a?token=***,c.csv", "s3://b/a,c.csv"),
        ("s3://a,s3://KEY:hush@b/c", "s3://a,s3://***@b/c", "s3://a,s3://b/c"),
        ("s3://b/a?Api-Key=hush&region=x", "s3://b/a?Api-Key=***&region=x", "s3://b/a?region=x"),
        (
            "abfs://c@a.net/x?sv=1&sig=hush&access_token=hush",
            "abfs://c@a.net/x?sv=1&sig=***&access_token=***",
            "abfs://c@a.net/x?sv=1",
        ),
        (
            '[{"url": "http://a:8000"}, {"url": "http://u:hush@b?key=hush"}]',
            '[{"url": "http://a:8000"}, {"url": "http://***@b?key=***"}]',
            '[{"url": "http://a:8000"}, {"url": "http://b"}]',
        ),
    ],
)
def test_credentials_are_masked_in_messages_and_left_out_of_files(given, shown, stored):
    error = pickle.loads(pickle.dumps(UserError(f"Cannot open {given}: no.")))
    assert str(error) == f"Cannot open {shown}: no."
    assert without_secrets({"dataset": (given,), "seed": 1}) == {"dataset": (stored,), "seed": 1}


@pytest.mark.parametrize(
    "text",
    [
        "http://host:8000/models/a@v2",
        "http://a:8000,http://b:8000/x@y",
        "hf://datasets/a/b@main/x.csv",
        "s3://b/a?endpoint_override=127.0.0.1:9000&scheme=http",
        "See http://host:8000 or write to me@example.com.",
        "https://example.com/watch?v=12&max_tokens=3",
    ],
)
def test_what_holds_no_credentials_stays(text):
    assert redact(text) == without_secrets(text) == text
