"""Finds passwords, keys and tokens in joined text. It uses no network.

Providers' tokens are Kingfisher's to know. Our own rules find a secret by what leads up to it, and this file tells it
from what else stands there: a placeholder, a reference, a hash, or code.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

from . import secret_rules as rules
from .text import Span, compile_rule

PASSWORD, TOKEN, PRIVATE_KEY = "Password", "Token", "Private Key"

_VALUE = re.compile(
    rb"""[brf]?(?P<quote>\\*["'`])(?P<quoted>[^\n\xfe\xff]{0,2000}?)(?<!\\)(?P=quote)"""
    rb"""|["']?(?P<bare>[^\s"'`\\\xfe\xff]{1,4000})"""
)
_REFERENCE = re.compile(
    r"""\$ (?: [{(] | [A-Z_][A-Z\d_]*(?:$|[/:@]) | [a-z_]+$ | [a-z]+[A-Z][A-Za-z]+$ | env: | \w+-> )  # a variable
    | .*(?: \{\{ | \$\{ | \#\{ | <% ) | \{[^{}]*\}$ | \{\w+\} | \{$ | %(?: \( | \w$ | \w+%$ )  # a template's slot
    | <.*> | <[a-zA-Z_ -]+$ | \[.*\]$ | __\w+__$                                                # a gap to fill
    | ![A-Za-z]+$ | [&*:@][a-z_]+$ | --?[a-zA-Z][a-zA-Z-]*$ | [~^]?\d+\.\d+\.\d+$        # a tag, a flag, a version
    | [a-z_]{2,12}=$                                                           # a keyword, as after argparse's flag
    | /[a-z.][\w.-]*/ | /[a-z]+$ | /Users/ | \.\.?/ | ~/ | [A-Z]:\\ | [\w./-]+\.(?:pem|key|json|txt|p12|crt|env|ya?ml)$
    | [a-z][a-z+]*:// | (?:arn|urn|vault|env|file|secretsmanager): | projects/ | ENC[\[(]      # where it is kept
    """,
    re.VERBOSE,
)
_HASH = re.compile(
    r"\$(?:2[abxy]|[156y]|apr1|argon2\w*|scrypt|pbkdf2[\w-]*)\$|(?:sha\d+|md5|pbkdf2|SCRAM|scrypt)[:$_-]"
)
_PLACEHOLDER = re.compile(
    r"(?i:.*(?:your|example|placeholder|change[_ -]?(?:me|this|it)|replace|redacted|dummy|xxxx|[_ -]here$))"
    r"|.*(?:\*\*\*|\.\.\.|\xe2\x80\xa6|\xe2\x80\xa2)|(.)\1*$|\W+$"
)
# A value of nothing but these words is a name, a type or a message.
_COMMON_WORDS = frozenset(
    """a access admin an and any api argon auth authentication bar bcrypt bearer blank bool boolean bytes client confirm
    correct current database db default denied disabled empty enabled encrypted enter env error expired failed fake
    false field foo forgot from hash hashed hidden id incorrect input int integer invalid is jwt key login masked
    missing mock must my mysql name needed new nil no none not null number object of off old on optional or pass
    passphrase passwd password plain postgres prompt pw pwd real refresh required reset root sample secret set
    sk some str string test text the to todo token true undefined unknown unset user username valid value var
    varchar wrong x yes""".split()  # noqa: SIM905
)
_SAYS_SOMETHING = re.compile(
    r"(?i:pass|secret|token|(?<!mon)key|\b(?:must|should|cannot|not|required?|enter|invalid|least|char\w*|bearer|basic)\b)|[|:=<>{}]"
)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_MADE_OF_WORDS = re.compile(r"(?:[A-Z]?[a-z]{2,20}+(?![a-z])|[A-Z]{2,12}(?![A-Za-z])|[vx]?\d{1,4}(?!\d)|[_./: -])++")
_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z_]*\d?")
_EXPRESSION = re.compile(
    r"[&*!(\[{]*[A-Za-z_]\w*(?:(?:\??\.|::|->)[A-Za-z_]\w*)*(?:!?[(\[<](?:$|[A-Za-z_)\]]|\d+(?:$|[)\],])))"
)
_ATTRIBUTE = re.compile(r"[&*]?[A-Za-z_]+\d?(?:(?:\??\.|::|->)[A-Za-z_]+\d?)+!?")
_CONSTANT = re.compile(r"[A-Z]+(?:_[A-Z\d]+)+")

_PASSWORD_NAME = re.compile(
    r"pass(?:word|wd|phrase|code|wort)|pwd$|psk$|[_.-]pw$|^sshpass$"
    r"|(?:db|sql|pg|redis|mongo|smtp|mail|ftp|ssh|ldap|admin|root|user|auth|sudo|become|store|key|proxy|wifi)[_.-]?pass",
    re.IGNORECASE,
)
_SECRET_NAME = re.compile(
    r"secret|(?:api|access|private|master|encryption|license|account|shared)[_. -]?key"
    r"|(?:api|auth|access|refresh|bot|private|admin)[_.-]?token",
    re.IGNORECASE,
)
_TOKEN_NAME = re.compile(
    r"(?i:token|auth|credential|_salt$|^sig$|amz-signature|(?:app|client|jwt|hmac|signing|subscription|service|session|role)[_.-]?key)"
    r"|[A-Z\d]_KEY|^[Xx]-.*-[Kk]ey"
)
_HARMLESS_NAME = re.compile(
    r"(?:public|publishable|site|page|next|continuation|cursor|cache|idempotency|primary|foreign|partition|sort|gpg|existing"
    r"|anon)[_.-]?(?:key|token|secret)$|^next_public_",
    re.IGNORECASE,
)
# Kingfisher's rules for what is no secret, and for what ours cut out more exactly.
_PASSED_OVER = re.compile(r"-id\b|-pub(?:lic)?-|-(?:url|host|name|username|domain|address)(?:\.\d)?$|curl-auth|-uri$")
_SPELLINGS = {"github": "GitHub", "gitlab": "GitLab", "aws": "AWS", "gcp": "GCP", "openai": "OpenAI", "jwt": "JWT"}
_LONG_WORD = re.compile(rb"[!-~]{16}")
_FOR_KINGFISHER = bytes.maketrans(b"\0\xfe\xff", b" =\n")  # with NULs, it would take the text for UTF-16

Finder = Callable[[bytes], Iterator[Span]]


class _Value(NamedTuple):
    start: int
    end: int
    text: str  # a character for each byte
    is_quoted: bool


def secret_finders() -> list[tuple[str, Finder]]:
    """The finders, each after a pattern that must match for it to find anything. Of equal spans, the first counts."""
    by_match: list[tuple[tuple[str, ...], Callable[[bytes, Any], Span | None]]] = [
        ((rules.PRIVATE_KEY,), lambda _, match: Span(match.start(), match.end(), PRIVATE_KEY)),
        ((rules.PREFIXED_TOKEN,), _prefixed_token),
        (rules.PASSWORD_INSIDE, partial(_in_group, kind=PASSWORD)),
        (rules.TOKEN_INSIDE, partial(_in_group, kind=TOKEN)),
        (rules.PASSWORD_FOLLOWS, partial(_following, kind=PASSWORD)),
        (rules.QUOTED_PASSWORD_FOLLOWS, partial(_following, kind=PASSWORD, needs_quotes=True)),
        (rules.TOKEN_FOLLOWS, partial(_following, kind=TOKEN)),
        ((rules.ASSIGNMENT,), _assigned),
        (rules.NAMED, _named),
        (rules.NAMED_IN_CODE, partial(_named, needs_quotes=True)),
        ((rules.TOLD,), _told),
    ]
    own = [(each, partial(_judged, compile_rule(each), judge)) for patterns, judge in by_match for each in patterns]
    return [(r"[!-~]", _providers_tokens), *own]


def is_distinctive(secret: str) -> bool:
    """Whether the same characters, anywhere else in a conversation, must be that secret too."""
    is_one_word = secret.isalpha() or secret.isdigit()
    return len(secret) >= (14 if is_one_word else 7) and not _CONSTANT.fullmatch(secret)


def _judged(rule: Any, judge: Callable[[bytes, Any], Span | None], text: bytes) -> Iterator[Span]:
    return filter(None, (judge(text, match) for match in rule.finditer(text)))


@cache
def _scanner() -> Any:
    """Kingfisher's scanner alone, since its validators would send a secret to its provider."""
    from kingfisher_sdk import Scanner

    return Scanner(base64=False)


def _providers_tokens(text: bytes) -> Iterator[Span]:
    if not _LONG_WORD.search(text):  # this spares most short rows a call of 40 microseconds
        return
    # Its rules want a word's boundary, which the `n` of a line break inside JSON would hide.
    for finding in _scanner().scan(text.translate(_FOR_KINGFISHER).replace(b"\\n", b" \n").replace(b"\\t", b"  ")):
        rule = re.split("[./]", finding.rule_id.removeprefix("veles."))[1]
        start, end = finding.location["start_offset"], finding.location["end_offset"]
        name = text[max(start - 12, 0) : start].rstrip(b"\"' =:\xfe").lower()
        if rule == "private-key":
            yield Span(start, end, PRIVATE_KEY)
        elif not (name.endswith((b"_id", b"-id")) or (_PASSED_OVER.search(rule) and "webhook" not in rule)):
            provider = rule.partition("-")[0]
            token = text[start:end].decode("latin-1")
            if not (_PLACEHOLDER.match(token) or _MADE_OF_WORDS.fullmatch(token) or token.startswith(("$", "<", "{"))):
                yield Span(start, end, f"{_SPELLINGS.get(provider, provider.title())} {TOKEN}")


def _prefixed_token(text: bytes, match: Any) -> Span | None:
    before = text[max(match.start() - 2, 0) : match.start()]
    is_inside_a_word = before[-1:].isalnum() and before not in (b"\\n", b"\\t") and not match[0][:1].isdigit()
    token = match[0].decode()
    is_made_of_words = "-" in token and _MADE_OF_WORDS.fullmatch(token[4:].lower())
    if is_inside_a_word or is_made_of_words or not _is_literal(token):
        return None
    is_generated = token.isupper() or token[-30:].isalnum() or _looks_generated(token)
    return Span(match.start(), match.end(), TOKEN) if is_generated else None


def _in_group(text: bytes, match: Any, kind: str) -> Span | None:
    value = match[1].decode("latin-1")
    is_secret = _is_literal(value) and (kind == PASSWORD or _looks_generated(value))
    return Span(match.start(1), match.end(1), kind) if is_secret else None


def _following(text: bytes, match: Any, kind: str, needs_quotes: bool = False) -> Span | None:
    stops = b";" if kind == TOKEN else b""
    value = _value_at(text, match.end(), b"@" if match[0].endswith(b"/") else stops)
    if value is None or (needs_quotes and not value.is_quoted) or not _is_literal(value.text):
        return None
    is_a_setting = re.match(r"[a-z_]+=\w", value.text)
    if kind == TOKEN and (is_a_setting or not _looks_generated(value.text) or _is_expression(value.text)):
        return None
    return Span(value.start, value.end, kind)


def _named(text: bytes, match: Any, needs_quotes: bool = False) -> Span | None:
    is_in_a_tag = match[0].endswith(b">")
    value = _value_at(text, match.end(), stops=b"<" if is_in_a_tag else b"")
    if value is None or (needs_quotes and not value.is_quoted):
        return None
    if is_in_a_tag and not text.startswith(b"</", value.end):
        return None
    is_prose = not value.is_quoted and value.text.isalpha() and len(value.text) < 10 and b"-" in match[0][:2]
    return None if is_prose else _by_name(match[1].decode(), value)


def _assigned(text: bytes, match: Any) -> Span | None:
    name, operator = match[1].decode(), text[match.end(1) : match.end()]
    before = text[max(match.start() - 4, 0) : match.start()]
    name = name[1:] if before.endswith(b"\\") and name[0] in "nt" else name  # after a line break inside JSON
    name = f"api_{name}" if before.lower() == b"api " else name
    is_in_a_query = before.endswith((b"?", b"&"))
    if name == "sig" and not is_in_a_query:  # only that of a signed address gives access
        return None
    if operator == b":" and re.search(rb":\d{12}:$", text[max(match.start() - 14, 0) : match.start()]):  # in an ARN
        return None
    if before.endswith(b"${") and operator != b":-" and operator != b":=":
        return None
    if operator == b"\xfe":  # an argument of a call
        end = text.index(b"\xff", match.end())
        return _by_name(name, _Value(match.end(), end, text[match.end() : end].decode("latin-1"), True))
    if operator != b"=":
        stops = b""
    elif is_in_a_query:
        stops = b"&#"
    else:
        stops = b"" if name.isupper() and before[-1:] != b";" else b";&"
    value = _value_at(text, match.end(), stops)
    if value is None:
        return None
    is_literal = value.is_quoted or (is_in_a_query and operator == b"=")
    if not is_literal and _is_code(name, operator, value.text, text[value.end : value.end + 3]):
        return None
    return _by_name(name, value)


def _told(text: bytes, match: Any) -> Span | None:
    value = _value_at(text, match.end()) if match[0].endswith((b" ", b"/", b":")) else None
    if value is None or not _is_literal(value.text) or _is_expression(value.text) or " " in value.text:
        return None
    is_stated = b" is" in match[0] and b"token" not in match[0].lower()
    has_digits_and_letters = re.search(r"\d", value.text) and re.search("[A-Za-z]{2}", value.text)
    is_a_term = re.fullmatch(r"(?i:(?:sha|aes|utf|base|argon|pbkdf)\S*|\d+-\D+)", value.text)
    is_unusual = has_digits_and_letters and not is_a_term
    is_long_word = value.text.isalpha() and len(value.text) > 15
    if len(value.text) >= 6 and (is_unusual or (is_stated and (value.is_quoted or is_long_word))):
        is_a_token = b"token" in match[0].lower()
        return None if is_a_token and not _looks_generated(value.text) else Span(value.start, value.end, PASSWORD)
    return None


def _value_at(text: bytes, position: int, stops: bytes = b"") -> _Value | None:
    """What stands there in quotes, or else up to a space or one of `stops`, without the punctuation after it."""
    match = _VALUE.match(text, position)
    if match is None:
        return None
    if match["quote"]:
        return _Value(*match.span("quoted"), match["quoted"].decode("latin-1"), True)
    bare = match["bare"]
    for stop in stops:
        bare = bare.partition(bytes([stop]))[0]
    if b"{" not in bare and b"[" not in bare:
        bare = bare.rstrip(b"}],;.:)")
    start = match.start("bare")
    return _Value(start, start + len(bare), bare.decode("latin-1"), False)


def _by_name(name: str, value: _Value) -> Span | None:
    """The value's span, if it is a secret. The surer the name, the less its value must look like one."""
    if _HARMLESS_NAME.search(name) or not _is_literal(value.text):
        return None
    is_variable = name.isupper() and "_" in name
    is_sentence = " " in value.text and not _is_passphrase(value.text)
    has_only_words = not re.search(r"[^\sA-Za-z_.-]", value.text)
    repeats_the_name = has_only_words and _words(value.text).issubset(_words(name) | _COMMON_WORDS)
    if is_sentence or repeats_the_name or _CONSTANT.fullmatch(value.text):
        return None
    is_pass = (is_variable and name.endswith("_PASS")) or (name == "pass" and value.is_quoted and len(value.text) > 6)
    if _PASSWORD_NAME.search(name) or is_pass:
        return Span(value.start, value.end, PASSWORD)
    is_sure = _SECRET_NAME.search(name) or (is_variable and name.endswith("_TOKEN") and re.search(r"\d", value.text))
    if (is_sure and len(value.text) >= 8) or (_TOKEN_NAME.search(name) and _looks_generated(value.text)):
        return Span(value.start, value.end, TOKEN)
    return None


def _is_code(name: str, operator: bytes, value: str, after: bytes) -> bool:
    """Whether a value without quotes is a variable, a type or the start of a sentence, and not a setting."""
    is_shell = operator in (b"=", b":-")
    if is_shell and name.isupper():  # a variable of the environment
        return _is_expression(value) and bool(re.search(r"(?i)[(\[]|env|pass|secret|token|key", value))
    is_in_code = operator.strip() in (b"==", b"===", b"=>") or b"]" in operator or re.match(r"[\w.]*[(\[]", value)
    if is_in_code or _is_expression(value):
        return True
    if not _IDENTIFIER.fullmatch(value) or _looks_generated(value):
        return False
    if is_shell and (name.startswith("-") or (name[0].isupper() and after.startswith(b";"))):
        return False
    ends = (b" #", b"  ", b" -", *([b" "] if is_shell else []))
    goes_on = after[:1] not in b"\r\n\xff\\\"'&" and not after.startswith(ends)
    names_a_secret = re.search("(?i)pass|pwd|secret|token|key|cred", value) and not value[-1].isdigit()
    is_camel_case = value[0].islower() and not (value.islower() or value[-1].isdigit() or name.isupper())
    is_compound = is_camel_case or ("_" in value and operator.strip() != b":")
    is_short_word = len(value) < 8 and not (value[-1].isdigit() or name.isupper())
    is_an_attribute = name.startswith(("self.", "this."))
    is_a_variable = names_a_secret and not (name.isupper() or (value.islower() and len(value) > 10))
    return bool(goes_on or is_an_attribute or is_compound or is_short_word or is_a_variable)


def _is_expression(value: str) -> bool:
    return bool(_EXPRESSION.match(value) or (_ATTRIBUTE.fullmatch(value) and not _is_random(value)))


def _is_literal(value: str) -> bool:
    if len(value) < 4 or value != value.strip(" "):
        return False
    if _REFERENCE.match(value) or _HASH.match(value) or _PLACEHOLDER.match(value):
        return False
    return bool(re.search(r"[^\sA-Za-z_.:-]", value)) or not _words(value) <= _COMMON_WORDS


def _is_passphrase(value: str) -> bool:
    words = value.split()
    is_prose = _SAYS_SOMETHING.search(value) or (value[0].isupper() and not re.search(r"\d", value))
    return 2 <= len(words) <= 12 and value.isascii() and not is_prose


def _looks_generated(value: str) -> bool:
    is_token = len(value) >= 12 and re.fullmatch(r"[\w+/=.~:|%!@#*-]+", value, re.ASCII)
    if not is_token or _MADE_OF_WORDS.fullmatch(value):
        return False
    return _is_random(value) or bool(re.search(r"\d", value))


def _is_random(value: str) -> bool:
    """Whether its letters change case, or meet a digit, far more often than those of names do."""
    runs = re.findall(r"[A-Z]?[a-z]+|[A-Z]+|\d+", value)
    return len(value) >= 16 and (len(value) < 3.3 * len(runs) or max(map(len, runs), default=0) > 20)


def _words(text: str) -> set[str]:
    return {word.lower() for word in _WORD.findall(text)}
