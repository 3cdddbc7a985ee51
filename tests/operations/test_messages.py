"""Logs as JSON, and what wrong usage is told."""

import json
import signal
from datetime import datetime, timedelta, timezone

import pytest
from operations_support import run

AGENT = "ckpt-agent --coordinator=127.0.0.1:0 --socket=agent"
COORDINATOR = "ckpt-coordinator --listen=127.0.0.1:0 --state=state"
JSON = {"CKPT_LOG_FORMAT": "json"}


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def records_in(log):
    records = [json.loads(line) for line in log.splitlines()]
    assert records
    for record in records:
        assert list(record) == ["time", "level", "pid", "message"]
        time = datetime.strptime(record["time"], "%Y-%m-%dT%H:%M:%S.%f%z")
        assert abs(time - datetime.now(timezone.utc)) < timedelta(hours=1)
    return records


def test_daemons_log_json_in_which_names_stay_text(cluster, monkeypatch):
    monkeypatch.setenv("TZ", "EAST-9")
    node = 'a","level":"forged\\ é'
    coordinator = cluster.start_coordinator(log_format="json")
    monkeypatch.setenv("CKPT_LOG_FORMAT", "json")
    agent = cluster.start_agent(node, socket=cluster.socket_of("n"))
    agent.await_log("following")
    coordinator.await_log("has joined")
    for daemon in (coordinator, agent):  # or the coordinator may also log the loss of the node
        assert daemon.terminate() == 0
        records = records_in(daemon.log())
        (named,) = [record for record in records if f"'{node}'" in record["message"]]
        assert (named["level"], named["pid"]) == ("info", daemon.pid)


def test_the_library_logs_json(start_job, tmp_path):
    (rank,) = start_job(1, root=tmp_path / 'a"\n\udcff', **JSON)
    rank.call("open")
    rank.call("commit", 4)
    rank.signal(signal.SIGTERM)
    rank.exit_code()
    (record,) = records_in(rank.stderr())
    assert record["message"].endswith('a"\\x0a\\xff: step 4 is durable')


@pytest.mark.parametrize(
    ("command", "code", "environment"),
    [
        ("ckpt ls absent", 1, JSON),
        ("ckpt lss", 2, JSON),
        (f"{AGENT} --slots=1 --log-format=json", 2, {"CKPT_LOG_FORMAT": "text"}),
        (f"{AGENT} --log-format=json --tls", 2, {"CKPT_LOG_FORMAT": "xml"}),
    ],
)
def test_the_last_words_of_a_program_are_json_too(command, code, environment):
    (record,) = records_in(run(*command.split(), code=code, environment=environment).stderr)
    assert record["level"] == "error"
    assert record["message"].startswith(command.split()[0] + ": ")


@pytest.mark.parametrize("command", [AGENT, "ckpt ls run"])
def test_an_unknown_format_in_the_environment_is_wrong_usage(command):
    done = run(*command.split(), code=2, environment={"CKPT_LOG_FORMAT": "xml"})
    assert "CKPT_LOG_FORMAT: 'xml' is neither 'text' nor 'json'" in done.stderr


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (f"{AGENT} --memroy 1GiB", "no option '--memroy'; did you mean '--memory'?"),
        (f"{AGENT} --disk_limit=1GiB", "no option '--disk_limit'; did you mean '--disk-limit'?"),
        (f"{AGENT} --metrics-address=x:1", "did you mean '--metrics'?"),
        (f"{AGENT} --colour", "no option '--colour'; see `ckpt-agent --help`"),
        (f"{AGENT} --log-format=xml", "--log-format: 'xml' is neither 'text' nor 'json'"),
        (f"{AGENT} --metrics=9100", "--metrics: '9100' is not HOST:PORT"),
        ("ckpt-agent --sokcet=agent", "no option '--sokcet'; did you mean '--socket'?"),
        (f"{COORDINATOR} --partiy=2", "did you mean '--parity'?"),
        (f"{COORDINATOR} --timeout=2", "did you mean '--node-timeout'?"),
        ("ckpt stauts", "no command 'stauts'; did you mean 'status'?"),
        ("ckpt --verison", "no option '--verison'; did you mean '--version'?"),
        ("ckpt status --cordinator=x:1", "did you mean '--coordinator'?"),
        ("ckpt gc run --dryrun", "no option '--dryrun'; did you mean '--dry-run'?"),
        ("ckpt run --restart=3 -- true", "did you mean '--restarts'?"),
        ("ckpt --all verify run", "no option '--all'; a command's options go after its name"),
    ],
)
def test_a_wrong_option_is_named_with_the_likely_fix(command, words):
    assert words in run(*command.split(), code=2).stderr


@pytest.mark.parametrize(
    ("command", "text", "words"),
    [
        (AGENT, "\nmemroy = 1", "line 2: there is no option 'memroy'; did you mean 'memory'?"),
        (COORDINATOR, "groupsize = 4", "did you mean 'group-size'?"),
        (COORDINATOR, "[coordinator]\nparity = 1", "options go at the top"),
    ],
)
def test_a_wrong_key_is_named_with_the_likely_fix(tmp_path, command, text, words):
    (tmp_path / "options.toml").write_text(text)
    assert words in run(*command.split(), "--config=options.toml", code=2).stderr


@pytest.mark.parametrize(
    "words",
    [
        ["--etcd=http://me:hunter2@127.0.0.1:1"],
        ["--etcd=me:hunter2@127.0.0.1:1"],
        ["--etcd=htp://me:hunter2,hunter2@127.0.0.1:1"],
        ["--etcd=http://127.0.0.1:1?password=hunter2"],
        ["--etdc=http://me:hunter2@127.0.0.1:1"],
        ["--etdc", "http://me:hunter2@127.0.0.1:1"],
        ["http://me:hunter2 '@hunter2@127.0.0.1:1"],
        ["--lease=http://me:hunter2@127.0.0.1:1"],
        ["--metrics=me:hunter2@127.0.0.1"],
        ["--config=right.toml"],
        ["--config=misspelt.toml"],
        ["--config=unquoted.toml"],
    ],
)
def test_a_password_in_a_url_is_never_repeated(tmp_path, words):
    url = "http://me:hunter2@127.0.0.1:1"
    texts = {"right": f"etcd = '{url}'", "misspelt": f"etdc = '{url}'", "unquoted": f"etcd = {url}"}
    for name, text in texts.items():
        (tmp_path / f"{name}.toml").write_text(text)
    done = run(*COORDINATOR.split(), *words, code=2)
    assert done.stderr.startswith("ckpt-coordinator: ")
    assert "hunter2" not in done.stdout + done.stderr
