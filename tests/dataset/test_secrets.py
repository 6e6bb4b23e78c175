"""A secret or an owner reaches no token, file or upload, and nothing else is taken for one. All values are invented."""

import base64
import json
import random
import re
import stat
import string
import uuid

import pytest

from common.dataset.clean.redaction import Redactor, redact
from common.dataset.read import index
from common.storage import unpack

from ..helpers import ROOT, chat, contents, read_lines, write_rows
from ..small_models import make_tokenizer
from .logs import Session, claude_code, write_log
from .reading import QWEN3, read, stories

_DRAW = random.Random(0)
HEX = "0123456789abcdef"


def noise(length, letters=string.ascii_letters + string.digits):
    return "".join(_DRAW.choices(letters, k=length))


def segment(value):
    return base64.urlsafe_b64encode(json.dumps(value).encode()).decode().rstrip("=")


# Each as a text with a place for its secret part.
TOKENS = [
    ("AKIA{}", noise(16, string.ascii_uppercase + "234567")),
    ("aws_secret_access_key = {}", noise(40)),
    ("ghp_{}", noise(36)),
    ("github_pat_{}", noise(82)),
    ("glpat-{}", noise(20)),
    ("sk-proj-{}", noise(80)),
    ("sk-ant-api03-{}", noise(90)),
    ("hf_{}", noise(34, string.ascii_letters)),
    ("AIza{}", noise(35)),
    ("xoxb-1234567890-1234567890-{}", noise(24)),
    ("sk_live_{}", noise(24)),
    ("npm_{}", noise(36)),
    ("lin_api_{}", noise(40)),  # only Kingfisher knows this one
    ("x-api-key: {}", noise(32, HEX)),
    ("Authorization: Bearer {}", noise(40)),
    ("curl -H 'Authorization: Basic {}' localhost", base64.b64encode(b"shop:opensesame").decode()),
    ("Cookie: theme=dark; sessionid={}", noise(32)),
    ("https://api.shop.test/items?page=2&api_key={}&sort=up", noise(24)),
    ('var jwtKey = []byte("{}")', noise(32)),
    ("cargo login {}", noise(35)),
    (f"{segment({'alg': 'HS256'})}.{segment({'sub': 'shop'})}.{{}}", noise(43)),
    ("-----BEGIN OPENSSH PRIVATE KEY-----\n" + noise(70) + "\n{}\n-----END OPENSSH PRIVATE KEY-----", noise(70)),
]
PASSWORDS = ["correcthorsebattery", "Summer2024!", "tr0ub4dor", "Blue-Kettle.88", "greenKettle2", noise(18)]
PLACES_OF_A_PASSWORD = [
    "postgres://admin:{}@db/shop",
    "DB_PASSWORD={}",
    "export PGPASSWORD='{}' && psql",
    "mysql -u root -p{} shop",
    "psql --password={} shop",
    "sshpass -p '{}' ssh till",
    "curl -u shop:{} localhost",
    "docker login -u shop -p {}",
    "redis-cli -a {} ping",
    "echo '{}' | sudo -S reboot",
    "Server=db;User Id=shop;Password={};",
    "database:\n  password: {}\n  port: 5432",
    '{{"user": "shop", "password": "{}"}}',
    "<password>{}</password>",
    'connect(user="shop", password="{}")',
    'server.login(sender, "{}")',
    "CREATE USER shop IDENTIFIED BY '{}';",
    "machine db login shop password {}",
    "env:\n  PGPASSWORD: {}",
    '<property name="db.password">{}</property>',
    '{{"element": "Password field", "ref": "e3", "text": "{}"}}',
    "ENV ADMIN_PASSWORD {}",
    "- name: DB_PASSWORD\n  value: {}",
]
PLANTED = TOKENS + [(place, password) for place in PLACES_OF_A_PASSWORD for password in PASSWORDS]
LEAKED = "\n".join(form.format(secret) for form, secret in PLANTED[:40])
HARMLESS = [
    'parser.add_argument("--api-key", metavar="KEY")',
    *(f"commit {noise(40, HEX)}", f"sha256:{noise(64, HEX)}", f"sha512-{noise(86)}==", f"task-{noise(40)}"),
    *(str(uuid.UUID(int=_DRAW.getrandbits(128))), f"ssh-ed25519 AAAAC3NzaC1lZDI1NTE5{noise(48)}", f"toolu_{noise(24)}"),
    *("TOKEN=your_token_goes_here", "password: <password>", "Password: ********", "DB_PASSWORD=\nDB_HOST=localhost"),
    *("DB_PASSWORD=${DB_PASSWORD}", 'mysql -p"$PASSWORD"', "token: ${{ secrets.TOKEN }}", "TOKEN=$(cat token.txt)"),
    *(
        "API_KEY = os.environ['API_KEY']",
        "self.password = password",
        "secret = HMACSHA256Key(seed)",
        "token_type=Bearer expires_in=3600",
    ),
    *("def login(user: str, password: str) -> Token:", "password VARCHAR(255) NOT NULL,", "token = lexer.next_token()"),
    *('f"postgres://{user}:{password}@db"', "PasswordAuthentication no", "mkdir -p build && ssh -p 2222 till"),
    *("The password is stored as a hash.", "arn:aws:secretsmanager:eu-west-1:123456789012:secret:shop/db-Ab12Cd"),
]


def leaks(text):
    return [form for form, secret in PLANTED if secret[:12] in text or secret[-12:] in text]


@pytest.mark.parametrize("around", ["{}", "Output:\n{}\n", "é {}\r\né"])
def test_each_kind_is_found_in_text_and_inside_json(around):
    for form, secret in PLANTED:
        text = around.format(form.format(secret))
        for value in (text, {"nested": [json.dumps({"line": text}, ensure_ascii=False)]}):
            assert not leaks(str(redact(value))), text


def test_only_the_secret_is_replaced():
    for place in PLACES_OF_A_PASSWORD:
        assert redact(place.format("Summer2024!")) == place.format("<PASSWORD_1>")


def test_an_argument_is_a_secret_by_its_name():
    arguments = {"user": "shop2024admin", "apiKey": noise(300), "password": "lamp and trunk"}
    assert redact(arguments) == {"user": "shop2024admin", "apiKey": "<TOKEN_1>", "password": "<PASSWORD_1>"}


def test_hashes_placeholders_references_and_code_stay():
    texts = HARMLESS + [path.read_text() for path in (ROOT / "common").rglob("*.py") if path.stem != "secret_rules"]
    assert [redact(text) for text in texts] == texts


def test_one_value_has_one_stand_in_and_two_have_two():
    said = ["DB_PASSWORD=Summer2024!", "Type Summer2024! there", "ADMIN_PASSWORD=Winter2025?", "It was <PASSWORD_4>"]
    assert redact(said) == [
        "DB_PASSWORD=<PASSWORD_5>",
        "Type <PASSWORD_5> there",
        "ADMIN_PASSWORD=<PASSWORD_6>",
        said[3],
    ]


@pytest.mark.parametrize(
    ("text", "cleaned"),
    [
        ("/home/marten/a and /Users/ibis/b, /home/marten", "/home/user1/a and /Users/user2/b, /home/user1"),
        (r"C:\Users\marten\a", r"C:\Users\user1\a"),
        ("/home/marten/.claude/projects/-home-marten-shop", "/home/user1/.claude/projects/-home-user1-shop"),
        ("marten@box:/home/marten$ feed the marten", "user1@box:/home/user1$ feed the marten"),
        ("Ibis@shop.test, ibis@shop.test, heron@shop.test", "user1@example.com, user1@example.com, user2@example.com"),
        *((same, same) for same in ("git@host.org:shop.git", "pages/home/index.js", "left-pad@1.3.0", "logo@2x.png")),
    ],
)
def test_addresses_and_owners(text, cleaned):
    assert Redactor(personal_data=True).redact(text) == cleaned


def test_a_path_that_was_read_can_still_be_written(tmp_path):
    session = Session()
    session.user("Mail ibis@shop.test the list")
    for number, (line, output) in enumerate(
        [("ls ~", "/home/ibis/list"), ("mail ibis@shop.test </home/ibis/list", "")]
    ):
        session.call(f"m{number}", f"c{number}", line)
        session.result(f"c{number}", output)
    path = write_log(tmp_path / "s.jsonl", session.events)
    assert [message[-1] for message in stories(read(path))[0][:4]] == [
        *("Mail user1@example.com the list", "ls ~", "/home/user1/list", "mail user1@example.com </home/user1/list")
    ]
    assert "ibis@shop.test" in str(stories(read(path, personal_data="keep")))


def test_rows_lose_their_secrets_by_default_and_keep_their_addresses(check, tmp_path):
    path = write_rows(
        tmp_path / "rows.jsonl", [chat("Hello", "Hi"), chat("Ask ibis@shop.test", "DB_PASSWORD=tr0ub4dor")]
    )
    assert stories(read(path))[1] == [("user", "Ask ibis@shop.test"), ("assistant", "DB_PASSWORD=<PASSWORD_1>")]
    assert "ibis" not in str(stories(read(path, personal_data="redact")))
    kept = check(path, "--secrets", "keep", "--json")
    assert kept.figures["secrets"] == {"Password": 1} and "--secrets redact" in kept.err and "line 2" in kept.err
    assert check(path, "--secrets", "drop", "--json").figures["dropped"] == {"it holds a secret": 1}


@pytest.mark.parametrize("name", ["log.jsonl", "rows.jsonl"])
def test_none_reaches_a_token_a_file_or_the_screen(name, train, check, tmp_path, monkeypatch):
    monkeypatch.setattr(index, "CACHED_FROM_BYTES", 0)
    rows = claude_code(output=LEAKED, answer=LEAKED) if name == "log.jsonl" else [chat(LEAKED, LEAKED)]
    write_rows(tmp_path / name, [*rows, {"type": "user", "uuid": "u", "note": LEAKED}])
    flags = ("--data", name, *QWEN3, "--skip-bad-rows", "--max-seq-length", 4000)
    trained, shown = train(*flags, "--max-steps", 1).succeeded(), check(*flags, "--write", "out.jsonl").succeeded()
    tokens = [make_tokenizer().decode(each["input_ids"]) for each in check(*flags, "--dump").sequences]
    files = contents(tmp_path / "run") | contents(tmp_path / "cache/indexes")
    assert "bad_rows.jsonl" in files and "<PASSWORD_1>" in tokens[-1]
    assert not leaks(str([trained, shown, tokens, files, (tmp_path / "out.jsonl").read_text()]))


def test_what_quotes_private_data_is_its_owners_alone(train, check, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(index, "CACHED_FROM_BYTES", 0)
    rows = [chat(f"Xanadu {n}?", f"Xanadu {n}.") for n in range(30)]
    write_rows(tmp_path / "rows.jsonl", [*rows, {"Xanadu": 1}]).chmod(0o600)
    flags = ("--data", "rows.jsonl", "--skip-bad-rows")
    train(*flags, "--max-steps", 1).succeeded()
    cli("eval", "run", "--max-new-tokens", 2)
    check(*flags, "--write", "out.jsonl").succeeded()
    files = [path for path in tmp_path.rglob("*") if path.is_file() and re.search(b"Xanadu", path.read_bytes())]
    assert {"records", "bad_rows.jsonl", "out.jsonl", "conversations.jsonl"} <= {path.name for path in files}
    files += [tmp_path / "run/report.html", tmp_path / "run/eval.json"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o600}


def test_write_replaces_no_file_unasked(check, rows_file, tmp_path):
    (tmp_path / "out.jsonl").write_text("Mine")
    check(rows_file, "--write", "out.jsonl").refused("exists", "--overwrite")
    assert (tmp_path / "out.jsonl").read_text() == "Mine"
    check(rows_file, "--write", "out.jsonl", "--overwrite").succeeded()
    assert len(read_lines(tmp_path / "out.jsonl")) == 40


def test_a_job_gets_only_the_cleaned_conversations(hub, train, check, tmp_path):
    hub.command_instead = ["sleep", "600"]
    write_log(tmp_path / "log.jsonl", claude_code(output=f"{LEAKED}\n/home/marten"))
    flags = (*QWEN3, "--max-seq-length", 4000)
    train("--data", "log.jsonl", *flags, "--backend", "hf-jobs", "--yes", "--detach").succeeded()
    (uploaded,) = (files["input.tar"] for files in hub.repos.values())
    assert not leaks(uploaded.decode(errors="replace")) and b"marten" not in uploaded
    (tmp_path / "input.tar").write_bytes(uploaded)
    unpack(tmp_path / "input.tar", tmp_path / "job")
    assert json.loads((tmp_path / "job/settings.json").read_text())["data"] == ["data"]
    assert check("job/data", *flags, "--dump").sequences == check("log.jsonl", *flags, "--dump").sequences
