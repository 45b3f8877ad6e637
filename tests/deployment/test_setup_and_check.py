"""`lipfed setup`, and `lipfed check` against a stand-in for the proxy on loopback."""

import shutil
import ssl
import threading
import time
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from made_up import patients
from support import command, contents

from lipfed_flwr.cli import main
from lipfed_flwr.client.node_config import package_version
from lipfed_flwr.config import importing
from lipfed_flwr.deployment import checks
from lipfed_flwr.privacy.roster import Roster, new_key, public_key, simulated_key

SERVER, SITE = Path("lab/server"), Path("lab/site-a")
RUN = 'dataset="table" label="outcome" method="fedavg"'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(importing, "_allowed", None)
    patients(120)[["age", "outcome"]].assign(risk=0.5).to_csv("a.csv", index=False)


def set_up(address="127.0.0.1:8443", sites="a"):
    assert main(["setup", "lab", "--address", address, "--sites", sites]) == 0


def test_private_keys_are_made_where_they_stay_and_only_their_owner_reads_them():
    set_up()
    assert not any(b"PRIVATE" in file.read_bytes() for file in SITE.iterdir())
    assert main(["setup", str(SITE), "--data", "a.csv"]) == 0
    private = [f for f, content in contents(Path("lab")).items() if b"PRIVATE" in content]
    assert {file.name for file in private} == {"ca.key", "server.key", "node.key", "sum.key"}
    assert {file.stat().st_mode & 0o777 for file in private} == {0o600}


def roster_text(*others):
    lines = Roster({name: public_key(simulated_key(k)) for k, name in enumerate(others)}).text
    return (SITE / "sum.pub").read_text("utf-8") + lines


def pin(text):
    Path("roster.toml").write_text(text, "utf-8")
    return main(["setup", str(SITE), "--roster", "roster.toml"])


def test_a_site_pins_only_a_sound_roster_that_has_its_own_key(capsys):
    set_up()
    assert main(["setup", str(SITE), "--data", "a.csv"]) == 0
    good, own = roster_text("b", "c"), roster_text()
    another = f'a = "{public_key(simulated_key(9)).hex()}"\n'
    weak, twice = f'd = "{"00" * 32}"\n', own.replace("a =", "d =")
    for bad in (good.replace(own, another), good + weak, good + twice, good + own, good + "d = 1"):
        assert pin(bad) == 2 and not Roster.pinned_in(SITE / "state/site-a")
    assert pin("\n".join(reversed(good.splitlines()))) == 0
    assert Roster.parse(good).fingerprint in capsys.readouterr().out
    assert pin(roster_text("b")) == 0
    assert list(Roster.pinned_in(SITE / "state/site-a").keys) == ["a", "b"]


def test_a_key_for_sums_that_came_with_the_folder_is_refused():
    set_up()
    (SITE / "state/site-a").mkdir(parents=True)
    (SITE / "state/site-a/sum.key").write_bytes(new_key())
    assert main(["setup", str(SITE), "--data", "a.csv"]) == 2


def test_setting_up_again_adds_what_is_missing_and_overwrites_nothing():
    set_up()
    assert main(["setup", str(SITE), "--data", "a.csv"]) == 0
    (SERVER / "nginx.conf").write_text("edited")
    (SERVER / "ca.key").rename("elsewhere")
    before = contents(Path("lab"))
    set_up(sites="a,b")
    assert main(["setup", str(SITE)]) == 0
    assert contents(Path("lab")).items() > before.items() and Path("lab/site-b/ca.crt").exists()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("new --sites a", "give --address"),
        ("new --address host", "HOST:PORT"),
        ("new --address 0.0.0.0:8443", "HOST:PORT"),
        ("new --address a;b:8443", "HOST:PORT"),
        ("new --address host:8000", "--local-port"),
        ("new --address host:1 --sites a/b,A?b", "would share a folder"),
        ("ne'w --address host:1", "without quotes"),
        ("lab --sites A", "would share a folder"),
        ("lab --address other:8443", "is set up for 127.0.0.1:8443"),
        ("lab --data a.csv", "has no link.toml"),
        ("lab/server", "the server's folder"),
        ("lab/site-a", "with --data"),
        ("lab/site-a --data absent.csv", "does not exist"),
        ("lab/site-a --sites b", "go with the folder"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(words, cause, capsys):
    set_up()
    before = contents(Path())
    assert main(["setup", *words.split()]) == 2
    assert cause in capsys.readouterr().err and contents(Path()) == before


def test_half_a_key_is_never_replaced(capsys):
    set_up()
    (SERVER / "server.crt").unlink()
    key = (SERVER / "server.key").read_bytes()
    assert main(["setup", "lab"]) == 2 and "server.crt is missing" in capsys.readouterr().err
    assert (SERVER / "server.key").read_bytes() == key


def test_a_sites_name_stays_text():
    name = "../$(reboot) %h 'Zürich'; }\\"
    set_up(sites=name)
    [site] = Path("lab").glob("site-*")
    assert main(["setup", str(site), "--data", "a.csv"]) == 0
    assert tomllib.loads((site / "node.toml").read_text("utf-8"))["site"] == name
    holders = {f.name for f, content in contents(Path("lab")).items() if b"$(reboot)" in content}
    assert holders == {"link.toml", "node.toml", "sum.pub"}


def test_a_node_that_ran_before_keeps_its_ledger(tmp_path):
    (earlier := tmp_path / "home/lipfed-flwr/site-a").mkdir(parents=True)
    set_up()
    assert main(["setup", str(SITE), "--data", "a.csv"]) == 0
    assert tomllib.loads((SITE / "node.toml").read_text())["state-dir"] == str(earlier.parent)
    assert str(earlier.parent) in (SITE / "lipfed-node.service").read_text()


def test_systemd_accepts_the_service_files(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze")
    assert main(["setup", "100% of it", "--address", "[::1]:8443", "--sites", "a"]) == 0
    assert main(["setup", "100% of it/site-a", "--data", "a.csv"]) == 0
    files = [shutil.copy(file, tmp_path) for file in tmp_path.glob("*/*/*.service")]
    done = command("systemd-analyze", "verify", *files, cwd=".", timeout=60)
    assert len(files) == 2 and done.returncode == 0 and "lipfed-" not in done.stderr, done.stderr


class Proxy(BaseHTTPRequestHandler):
    def do_POST(self):
        self.send_error(self.server.control)

    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{self.server.release} {time.time() + self.server.ahead}".encode())

    def log_message(self, *words):
        pass


@pytest.fixture
def proxy(monkeypatch):
    """`tests/engines/test_supernodes.py` has the real one, and asks after a real key."""
    monkeypatch.setattr(checks, "is_registered", lambda *arguments: True)
    with HTTPServer(("127.0.0.1", 0), Proxy) as server:
        set_up(f"127.0.0.1:{server.server_port}")
        assert main(["setup", str(SITE), "--data", "a.csv", "--label", "outcome"]) == 0
        assert pin(roster_text("b", "c")) == 0
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(SERVER / "server.crt", SERVER / "server.key")
        server.socket = context.wrap_socket(server.socket, server_side=True)
        server.control, server.release, server.ahead = 403, package_version(), 0
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def failures(capsys, *words):
    code = main(["check", str(SITE), *words])
    failed = [line for line in capsys.readouterr().out.splitlines() if line.startswith("FAILED")]
    assert code == bool(failed)
    return "\n".join(failed)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("ahead", -30, "s ahead of the server"),
        ("ahead", 400, "s behind the server"),
        ("release", "0.0.1", "the server '0.0.1'"),
        ("release", "not our proxy", "not as the proxy"),
        ("control", 415, "does not turn away"),
    ],
)
def test_check_names_what_differs_from_the_server(name, value, cause, proxy, capsys):
    setattr(proxy, name, value)
    assert cause in failures(capsys)


def test_check_refuses_another_servers_certificate(proxy, capsys):
    assert main(["setup", "other", "--address", "127.0.0.1:8443"]) == 0
    shutil.copy("other/server/ca.crt", SITE)
    assert "is not accepted" in failures(capsys)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (RUN, ""),
        ('label="outcome" score="risk"', ""),
        ('label="outcome" score="age"', "not between 0 and 1"),
        (RUN.replace("outcome", "died"), "not agreed to the run's label"),
        ('label="outcome" score="chance"', "has no column 'chance'"),
        (RUN + ' model="mine:build"', "has not allowed"),
    ],
)
def test_check_reads_the_data_as_the_run_would(config, cause, proxy, capsys):
    failed = failures(capsys, "--run-config", config)
    assert cause in failed if cause else not failed


@pytest.mark.parametrize(("age", "cause"), [("50", ""), ("fifty", "'fifty' is not a number")])
def test_check_quotes_a_bad_cell_and_accepts_a_site_with_one_label(age, cause, proxy, capsys):
    rows = "".join(f"{20 + number * 7 % 30},ill\n" for number in range(40))
    Path("a.csv").write_text(f"age,outcome\n{rows}{age},ill\n")
    failed = failures(capsys, "--run-config", RUN)
    assert cause in failed if cause else not failed


@pytest.mark.parametrize(("spelled", "fits"), [("sick", True), ("unwell", False)])
def test_check_reads_the_labels_by_the_schemas_spellings(spelled, fits, proxy, capsys):
    table = patients(120)[["age", "outcome"]].replace({"ill": "sick", "well": "fine"})
    table.query("outcome == 'sick'").to_csv("a.csv", index=False)
    Path("s.toml").write_text(
        'labels = ["ill", "well"]\n[columns]\nage = { type = "number", range = [0, 99] }\n'
        f'[spellings]\noutcome = {{ {spelled} = "ill" }}'
    )
    failed = failures(capsys, "--run-config", f'{RUN} schema-file="s.toml"')
    assert not failed if fits else "a.csv, line" in failed


def test_setup_adds_the_study_to_node_toml_and_changes_no_line(proxy, capsys):
    before = (SITE / "node.toml").read_text()
    run = 'label="outcome" group-by="age:40:60" missing-values="age=0" rounds=3 accept="label-copy"'
    assert main(["setup", str(SITE), "--run-config", run]) == 0
    after = (SITE / "node.toml").read_text()
    added = {"group-by": "age:40:60", "missing-values": "age=0"}
    assert tomllib.loads(after) == tomllib.loads(before) | added and after.startswith(before)
    assert main(["setup", str(SITE), "--label", "risk"]) == 2
    assert 'label = "risk"' in capsys.readouterr().err
    assert (SITE / "node.toml").read_text() == after


@pytest.mark.parametrize(("least", "wards"), [(10, "a, b, c"), (3, "a, b, c, hospice")])
def test_the_page_lists_the_names_that_the_node_would_send(least, wards, proxy, capsys):
    table = patients(200)[["age", "ward", "outcome"]]
    table.loc[:7, "ward"] = "hospice"
    table.assign(name=[f"Person {k}" for k in range(200)]).to_csv("a.csv", index=False)
    node = SITE / "node.toml"
    node.write_text(node.read_text() + f"hide-below = {least}\n")
    assert main(["check", str(SITE), "--run-config", RUN + " hide-below=0"]) == 0
    page = capsys.readouterr().out
    assert f"'ward': {wards}\n" in page and "Person" not in page
    assert f"fewer than {least} people" in page and f"127.0.0.1:{proxy.server_port}" in page


def test_the_page_has_the_models_budget_and_the_nodes_limit(proxy, capsys):
    patients(200)[["age", "outcome"]].to_csv("a.csv", index=False)
    Path("s.toml").write_text(
        'labels = ["ill", "well"]\n[columns]\nage = { type = "number", range = [0, 99] }'
    )
    node = SITE / "node.toml"
    node.write_text(node.read_text() + "dp-limit = 7.5\n")
    run = f"""{RUN} schema-file="{Path("s.toml").absolute()}" dp-total-epsilon=0.25"""
    check = ["check", str(SITE.absolute()), "--run-config"]
    assert main([*check, run]) != 0
    assert "dp-limit-covers" in capsys.readouterr().out
    assert main([*check, run + " dp-model-epsilon=2"]) == 0
    page = " ".join(capsys.readouterr().out.split())
    assert "epsilon 2.25 and delta 1e-05" in page and "epsilon 7.5 and delta 0.0001" in page


@pytest.mark.parametrize("method", ["mixed+adapt", "fedavg"])
def test_the_page_tells_of_exact_sums_where_a_method_sends_them(method, proxy, capsys):
    assert main(["check", str(SITE), "--run-config", RUN.replace("fedavg", method)]) == 0
    assert ("exact sums" in capsys.readouterr().out) == (method != "fedavg")
