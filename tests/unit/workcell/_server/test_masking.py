"""Every form in which a secret is ordinarily shown is masked, and other text is left alone."""

import base64
import html
import json
import random
import shlex
import string
import subprocess
import textwrap
from itertools import pairwise
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given
from hypothesis import strategies as st

from workcell._server.masking import MASK, Masker, StreamMasker

BODY = textwrap.wrap(base64.b64encode(random.Random(1).randbytes(1190)).decode(), 64)
PEM = "\n".join(["-----BEGIN PRIVATE KEY-----", *BODY, "-----END PRIVATE KEY-----", ""])
SETTINGS = """\
[default]
apiVersion: v1
region = us-east-1
users:
  - user: {
      "type": "service_account",
      password: tr0ub4dor
    }
export API_KEY="plain-words-only"
correct horse battery
"""


def random_text(alphabet, shortest, longest):
    def draw(seed):
        chance = random.Random(seed)
        return "".join(chance.choices(alphabet, k=chance.randint(shortest, longest)))

    return st.integers(0, 10**6).map(draw)


tokens = random_text(string.ascii_letters + string.digits, 24, 90)
passwords = random_text("abcXYZ019éß€ " + string.punctuation, 6, 30).map("p{}d".format)
cuts = st.lists(st.integers(0, 400))


def streamed(masker, text, cuts):
    stream = StreamMasker(masker)
    pieces = [text[a:b] for a, b in pairwise([0, *sorted(cuts), max([len(text), *cuts])])]
    assert "".join(masker.pieces(pieces)) == masker.text(text)
    return "".join(map(stream.feed, pieces)) + stream.flush()


def coloured(text):
    return "".join(f"\x1b[01;3{at % 8}m\x1b[K{letter}" for at, letter in enumerate(text))[11:]


SHOWN_AS = [
    str,
    coloured,
    lambda value: json.dumps(value)[1:-1],
    lambda value: json.dumps(json.dumps(value))[3:-3],
    lambda value: repr(value)[1:-1],
    lambda value: repr(value.encode())[2:-1],
    lambda value: shlex.quote(f" {value} ")[2:-2],
    lambda value: quote(value, safe=""),
    quote_plus,
    html.escape,
    lambda value: base64.b64encode(value.encode()).decode(),
    lambda value: base64.urlsafe_b64encode(value.encode()).decode(),
    lambda value: base64.encodebytes(f"{value}\n".encode()).decode().strip(),
    "\0".join,
]


@given(tokens | passwords, st.sampled_from(["{}", "{}\n", " {}\r\n"]), cuts)
def test_each_form_is_masked_however_the_stream_is_cut(value, given_as, cuts):
    masker = Masker([given_as.format(value)])
    for show in SHOWN_AS:
        text = f"« {show(value)} »\n"
        assert masker.text(text) == streamed(masker, text, cuts) == f"« {MASK} »\n"


@given(tokens | passwords, st.text(string.ascii_lowercase, max_size=8))
def test_a_password_is_masked_within_basic_credentials(value, user):
    header = base64.b64encode(f"{user}:{value}".encode()).decode()

    before, mask, after = Masker([value]).text(header).partition(MASK)

    assert (mask, after) == (MASK, "") and len(before) <= (len(user) + 1) * 4 // 3 + 1


@given(tokens, st.integers(6, 23), st.sampled_from(["...", "…"]), cuts)
def test_a_value_that_is_cut_short_is_masked(value, kept, mark, cuts):
    masker, text = Masker([value]), f"'{value[:kept]}{mark}{value[-kept:]}'"

    assert masker.text(text) == f"'{MASK}{mark}{MASK}'"
    assert value[:4] not in (live := streamed(masker, text, cuts)) and value[-4:] not in live


@given(tokens, st.integers(0, 8), st.integers(16, 80))
def test_so_is_a_long_stretch_of_a_token_with_nothing_to_mark_the_cut(value, start, length):
    assert Masker([value]).text(f"<{value[start : start + length]}>") == f"<{MASK}>"


def test_so_is_most_of_a_value_that_is_made_of_words():
    masker = Masker(["correct-horse-battery-staple"])

    assert masker.text("correct-horse-batt, orse-battery-staple") == f"{MASK}, {MASK}"
    assert masker.text("a correct-horse") == "a correct-horse"


@pytest.mark.parametrize("script", ['printf %q "$V"', "declare -p V", 'set -x; : "$V"', "set"])
def test_a_value_is_masked_as_bash_quotes_it(script):
    value = 'left\'s $(a) "b" \\ `c` right'
    done = subprocess.run(["bash", "-c", f"exec 2>&1; {script}"], env={"V": value}, stdout=-1)

    shown = Masker([value]).text(done.stdout.decode())

    assert MASK in shown and "left" not in shown and "right" not in shown


@pytest.mark.parametrize("given_as", [PEM, PEM.replace("\n", "\r\n")], ids=["LF", "CRLF"])
def test_each_line_of_a_key_is_masked(given_as):
    masker = Masker([given_as])

    for whole in (PEM, PEM.replace("\n", "\r\n")):
        assert masker.text(whole).strip() == MASK
        assert masker.text(whole, by_line=True).split() == [MASK] * (len(BODY) + 2)
    for line in BODY:
        assert masker.text(f"key.pem:7:  {line}\r\n") == f"key.pem:7:  {MASK}\r\n"
    rewrapped = masker.text("\n".join(textwrap.wrap("".join(BODY), 40)))
    assert set(rewrapped.split()) == {MASK}


def test_the_commonplace_lines_of_a_secret_are_not():
    masker = Masker([SETTINGS, PEM])

    assert [masker.text(line.strip()) for line in SETTINGS.splitlines()] == [
        *("[default]", "apiVersion: v1", "region = us-east-1", "users:", "- user: {"),
        *('"type": "service_account",', MASK, "}", MASK, MASK),
    ]
    assert masker.text("tr0ub4dor plain-words-only") == f"{MASK} {MASK}"
    assert masker.text("-----BEGIN PRIVATE KEY-----") == "-----BEGIN PRIVATE KEY-----"


@pytest.mark.parametrize(
    ("value", "part"),
    [
        ("Bearer abcdefgh", "abcdefgh"),
        ("Authorization: token abc-def", "abc-def"),
        (f"Basic {base64.b64encode(b'ann:swordfish').decode()}", "swordfish"),
        ("ann:swordfish", "swordfish"),
        ("postgres://app:p%40ss-word@db/app", "p@ss-word"),
        ('{"user": "ann", "password": "open sesame"}', "open sesame"),
        ("machine example.com login ann password swordfish", "swordfish"),
    ],
)
def test_the_credential_within_a_value_is_masked(value, part):
    assert Masker([value]).text(f"ann sent {part}.") == f"ann sent {MASK}."


def test_what_a_secret_shares_with_ordinary_text_is_left_alone():
    header = "eyJhbGciOiJIUzI1NiIsInR5cCI6IkpXVCJ9"
    masker = Masker(
        [
            "postgresql://postgres:postgres@db.example.com:5432/production",
            "https://hooks.example.com/services/Zk3j9QpL2mXv7",
            "sk-ant-api03-Zk3j9QpL2mXv7Rt5Yw8Nb1Hc",
            "key-for-tests-0123456789abcdef",
            f"{header}.eyJzdWIiOiI0MiJ9.Qm9vZ2xlX3NpZ25hdHVyZV9oZXJlMTIzNDU2Nzg5",
            "secret",
        ]
    )
    text = (
        "postgres at db.example.com:5432/production, https://hooks.example.com/services/ or "
        f"https://... KEY=sk-ant-api03-... digits 0123456789abcdef {header}.eyJhIjoxfQ {MASK}"
    )

    assert masker.text(text) == text


def test_overlapping_secrets_and_broken_text_are_masked():
    masker = Masker(["Zk3j9QpL2mXv7Rt5", "Rt5Yw8Nb1HcQ2w9E4"])

    assert masker.text("\ud800Zk3j9QpL2mXv7Rt5Yw8Nb1HcQ2w9E4é") == f"\ud800{MASK}é"


def test_a_stream_holds_back_a_bounded_amount():
    stream = StreamMasker(Masker([value := "Zk3j9QpL2mXv" * 2]))

    assert stream.feed("done\n") == "done\n"
    assert MASK in "".join(stream.feed(value * 500) for _ in range(5))


@pytest.mark.parametrize("encode", [str, quote, lambda v: base64.b64encode(v.encode()).decode()])
def test_long_values_that_start_alike_are_each_masked_whole(encode):
    values = [f"{'a long phrase, ' * 40}{end}" for end in ("first", "second", "second and more")]
    text = "|".join(map(encode, values))

    assert Masker(values).text(f"<{text}>") == f"<{MASK}|{MASK}|{MASK}>"


@given(tokens | passwords, st.integers(0, 30), st.integers(0, 90), st.sampled_from([str, coloured]))
def test_json_is_masked_as_each_of_its_strings_would_be(value, start, end, shown):
    masker, text = Masker([value]), f"...{shown(value[start:end])}..."
    alone = masker.text(text)

    assert masker.json({"a": [1, None, {"b": text}]}) == {"a": [1, None, {"b": alone}]}
    assert masker.json([{text: 1.5}]) == [{alone: 1.5}]
