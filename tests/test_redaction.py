"""What counts as a secret, and what does not. All secrets here are made up."""

import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from probe import redaction
from probe.redaction import MARK

RANDOM = "q7Zr2Lw9Xc4Vb8Nm3K"


@pytest.fixture(autouse=True)
def _nothing_learned(monkeypatch):
    monkeypatch.setattr(redaction, "_learned", frozenset())


def check(redact, template, secret="opensesame"):
    """`@@` is where the secret stands."""
    expected = template.replace("@@", MARK)
    assert redact(template.replace("@@", secret)) == expected == redact(expected)


def words(line):
    return " ".join(redaction.arguments(line.split(" ")))


@pytest.mark.parametrize(
    "line",
    [
        "train.py --hf-token @@ --lr 0.1",
        "--hf_token=@@ x",
        "--token @@",
        "--hub_token @@ --push_to_hub_token @@ --use_auth_token @@",
        "--api-key @@ --apiKey @@ --APIKEY @@ --api_keys @@ --api-key-2 @@ --hf-token-read @@",
        "--wandb-key @@ --aws-secret-access-key @@ --s3-key @@ --client-secret @@ -password @@ --db-pass @@",
        "--telemetry-token @@ --credentials @@ --pwd @@",
        "+logger.wandb.api_key=@@ secrets.openai=@@ HF_TOKEN=@@ PGPASSWORD=@@",
        "--opts WANDB.API_KEY @@ SOLVER.LR 0.1",
        '--config {"model":"a","api_key":"@@","eos_token":"end"}',
        "--model_args pretrained=gpt2,token=@@,dtype=float16",
        "--env=HF_TOKEN=@@",
        "--data https://me:@@@example.invalid/a.tar --db postgresql://me:@@@localhost:5432/runs redis://:@@@host",
        "https://example.invalid/a?x=1&token=@@&y=2 https://example.invalid/a?sv=1&sig=@@#top",
        "https://example.invalid/a?X-Amz-Credential=@@&X-Amz-Signature=@@&X-Amz-Expires=60",
        "https://hooks.slack.com/services/@@",
    ],
)
def test_arguments_lose_their_secrets_and_nothing_else(line):
    check(words, line)


@pytest.mark.parametrize(
    "line",
    [
        "--max-new-tokens 8 --max_tokens=8 --tokens 1e9 --max-token 512 --token 50256 --tokens-per-step 4M",
        "--tokenizer gpt2 --tokenizer-type GPT2BPETokenizer --moe-token-dispatcher-type alltoall --token-ids 1,2",
        "--eos-token end --pad_token PAD --bos-token <s> --placeholder_token <cat-toy> --token [MASK] --stop-tokens a",
        "--token-file token.txt --password-file /run/pw --api-key-env OPENAI_API_KEY --secret-size 48",
        "--use_auth_token --lr 0.1 --use_auth_token True --no-auth data.txt --hf-token $HF_TOKEN",
        "--key loss --text-key content --json-keys text --num_key_value_heads 8 --author me --pass forward",
        "--revision 3f2a9c1b7d4e5f60718293a4b5c6d7e8f9012345 --model meta-llama/Llama-3.1-8B-Instruct",
        "secret.py data PWD=/home/me --run sk-learn-baseline-with-a-long-name hf_hub_download_progress_bars",
        "https://example.invalid:8080/a@b?page=2 ssh://git@example.invalid/a tcp://127.0.0.1:29500 s3://bucket/key",
    ],
)
def test_ordinary_arguments_stay(line):
    assert words(line) == line


@pytest.mark.parametrize("secret", ["123456", "-starts-with-a-dash", "two words, and 'more'", "p@ss/w:rd=&", "пароль"])
def test_a_password_goes_whole(secret):
    assert redaction.arguments(["--password", secret, f"--password={secret}"]) == [
        "--password",
        MARK,
        f"--password={MARK}",
    ]


@pytest.mark.parametrize(
    "secret",
    [
        "hf_" + 2 * RANDOM,
        "sk-proj-" + 2 * RANDOM,
        "ghp_" + 2 * RANDOM,
        "AKIA" + RANDOM.upper()[:16],
        f"eyJ{RANDOM}.{RANDOM}.{RANDOM}",
        f"-----BEGIN PRIVATE KEY-----\n{RANDOM}\n-----END PRIVATE KEY-----",
    ],
)
def test_a_token_of_a_known_form_needs_no_name(secret):
    check(redaction.text, "401 for @@ (try again)", secret)
    check(redaction.label, "0.@@", secret)


def test_a_shells_script_keeps_all_but_the_secret_and_digits_can_be_one():
    script = "HF_TOKEN={0} python train.py --api-token {0} --user-token '<|user|>'"
    assert redaction.arguments(["sh", "-c", script.format(123456)]) == ["sh", "-c", script.format(MARK)]


@pytest.mark.parametrize("template", ["--key @@", "--acme-key=@@", "https://@@@example.invalid/repo.git"])
def test_a_doubtful_place_holds_a_secret_only_if_it_looks_like_one(template):
    check(words, template, RANDOM)
    assert words(line := template.replace("@@", "loss")) == line


@pytest.mark.parametrize(
    "template",
    [
        "Authorization: Bearer @@",
        "{'Authorization': 'Basic x', 'Accept': 'a'}".replace("Basic x", "@@"),
        "export HF_TOKEN=@@; python train.py --wandb-key '@@' --lr 1",
        r"{\"password\": \"@@\", \"user\": \"me\"}",
        "Server=a;Pwd=@@;Uid=me",
        "cut short at api_key='@@",
        "the bearer of news, and a bearer instrument",
    ],
)
def test_text(template):
    check(redaction.text, template)


@pytest.mark.parametrize(
    "line",
    [
        'y = model(x, api_key="@@", mode="fast")',
        "model = AutoModel.from_pretrained('gpt2', token='@@').to('cpu')",
        'os.environ["HF_TOKEN"] = "@@"; f("a")',
        'api_key: str = r"@@"',
        'f(x, {"password": "@@", "user": "me"}, "b")',
        'f(os.getenv("HF_TOKEN", "@@"), "a")',
        'f(os.getenv("HF_TOKEN") or "@@", "a")',
        'f(token=args.token or "@@")',
        'parser.add_argument("--hf-token", default="@@", help="for the hub")',
        'run(["train", "--token", "@@"])',
        'login("@@"); f("a")',
        'get(url, auth=("@@", "@@"), mode="a")',
        'load("https://me:@@@example.invalid/w.pt")',
        "y = f(x)  # password: @@",
        'f(x, secret="""@@',
        "token = logits.argmax(-1)",
        'f(token=os.environ["HF_TOKEN"], key=key, password=password)',
        'attention(query, key=cache["key"], mode="sdpa")',
        'f(eos_token="end", token="[CLS]", api_key=f"{key}", key="loss")',
        'token = rearrange(x, "b n d -> b d n")',
        'y = torch.einsum("bd,vd->bv", token, weight) if token is not None else x[:, 0]))',
    ],
)
def test_source_lines(line):
    check(redaction.source, line)


def test_values_are_redacted_within_containers_and_numbers_stay():
    given = {"token": 7, "headers": {"Cookie": "a=b"}, "argv": ["--token", "abc"], "api_keys": ("a", "b"), "n": [1]}
    expected = given | {"headers": {"Cookie": MARK}, "argv": ["--token", MARK], "api_keys": (MARK, MARK)}
    assert redaction.value("0", given) == expected


def test_a_learned_secret_is_found_under_no_name_but_a_plain_word_is_not_learned():
    line = "from-the-line from-the-env bilinear /etc/key.json an-ordinary-value"
    assert redaction.text(line) == line
    variables = {"API_KEY": "from-the-env", "PASSWORD": "bilinear", "CREDENTIALS": "/etc/key.json"}
    redaction.learn(["--token", "from-the-line"], variables | {"NAME": "an-ordinary-value"})
    assert redaction.text(line) == f"{MARK} {MARK} bilinear /etc/key.json an-ordinary-value"


def test_a_shell_gives_a_redacted_command_its_secrets_back_or_refuses_it():
    original = ["--hf-token", "a b", "--pwd=$x'", "", "it's", "https://me:pw@host/?token=t&n=1", "--hf-token", "c"]
    line, variables = redaction.shell_line(["printf", r"%s\n", *redaction.arguments(original)])
    assert variables[0] == "HF_TOKEN" and "PWD" not in variables
    secrets = dict(zip(variables, ["a b", "$x'", "pw", "t", "c"], strict=True))
    assert subprocess.run(["/bin/sh", "-c", line], env=secrets, capture_output=True, text=True).stdout.split("\n") == [
        *original,
        "",
    ]
    refused = subprocess.run(["/bin/sh", "-c", line], env={}, capture_output=True, text=True)
    assert refused.returncode and not refused.stdout and "HF_TOKEN" in refused.stderr


@given(st.lists(st.sampled_from([*"\"'\\=:,()[]{}#@ \n.", "token", "--", "://", "f", "api_key", "x1"])).map("".join))
def test_any_text_is_taken(content):
    for redact in (redaction.text, redaction.source, redaction.label):
        assert (redacted := redact(content)) == content or MARK in redacted
