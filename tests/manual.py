"""Runs or checks each block and command of a page. What it cannot check fails the test."""

import os
import re
import runpy
import shlex
import shutil
import sys
import tomllib
import warnings
from argparse import ArgumentParser
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import pytest
from markdown_it import MarkdownIt
from support import CHECKOUT, command

from lipfed_flwr.cli import main, parse
from lipfed_flwr.client.node_config import NodeConfig
from lipfed_flwr.config.audit import DEPLOYED, audit_settings, check_columns
from lipfed_flwr.config.resolve import by_setting_name, resolve_settings
from lipfed_flwr.core.schema import read_schema

MANUAL = sorted(CHECKOUT.glob("docs/*.md"))
PAGES = [*sorted(CHECKOUT.glob("*.md")), *MANUAL]
PROJECT = tomllib.loads((CHECKOUT / "pyproject.toml").read_text("utf-8"))
# Modules that would rewrite the checkout, with the test that runs each.
RUN_BY_A_TEST = {
    "experiments.reference": "test_the_run_config_and_the_reference_are_in_step",
    "lipfed_flwr.cli.reference": "test_an_own_methods_settings_can_join_the_run_config",
}
# A line, or a line with its here-document.
_COMMAND = re.compile(r"^.*<<(\w+)\n(?s:.*?)^\1$|^.*\S.*$", re.MULTILINE)
_COMMAND_IN_TEXT = re.compile(r"(make|pip install|python -m|flwr) \S")
_ASSIGNMENT = re.compile(r"[A-Z_]+=")


def check_page(text):
    """Go through a page in order, as a reader would, in the working folder."""
    with patch.dict(os.environ, HOME=os.getcwd(), FLWR_HOME=str(Path(".flwr").absolute())):
        for token in MarkdownIt().parse(text):
            if token.type == "fence":
                assert token.info in BLOCKS, f"Nothing checks a block of {token.info!r}"
                BLOCKS[token.info](token.content)
            elif token.type == "code_block":
                programs = {line.split()[0] for line in token.content.splitlines() if line.strip()}
                assert not programs & PROGRAMS.keys(), f"Put this in a fence: {token.content}"
            for code in (t.content for t in token.children or [] if t.type == "code_inline"):
                if _ASSIGNMENT.match(code):
                    export(shlex.split(code))
                elif _COMMAND_IN_TEXT.match(code):
                    shell_block(code.replace("RUN_ID", "1"))


def shell_block(code):
    for match in _COMMAND.finditer(code.replace("\\\n", " ")):
        line = match[0]
        words = [os.path.expandvars(word) for word in shlex.split(line, comments=True)]
        if not words:
            continue
        if words[0] in ("cat", "mkdir", "printf"):  # these only make files
            in_bash(words[0], line)
        else:
            assert words[0] in PROGRAMS, f"Nothing checks this command: {line}"
            assert not re.search(r"\$\w", " ".join(words)), f"The page sets no value for: {line}"
            PROGRAMS[words[0]](words[1:])


def toml_block(code):
    if "labels" in code:
        Path("by-hand.toml").write_text(code)
        assert read_schema(Path("by-hand.toml")).width == 7
    else:
        resolve_settings(by_setting_name(tomllib.loads(code)))
        Path("heart.toml").write_text(code)


def text_block(code):
    """Text must be quoted from the examples, which other tests run. Comments may be added."""
    examples = "".join(file.read_text("utf-8") for file in CHECKOUT.glob("docs/examples/*.*"))
    examples += "".join(file.read_text("utf-8") for file in CHECKOUT.glob("docs/examples/*/*.py"))
    for line in code.splitlines():
        assert line.startswith("#") or line in examples, f"No file in docs/examples has: {line}"


def in_bash(program, line):
    if not shutil.which(program):
        pytest.skip(f"needs {program}")
    done = command("bash", "-euc", line, cwd=".", timeout=30)
    assert done.returncode == 0, done.stderr


def export(words):
    os.environ.update(os.path.expandvars(word).split("=", 1) for word in words)


def lipfed(words):
    if "--seeds" in words:  # only the first, to save time
        place = words.index("--seeds") + 1
        words[place] = words[place].split(",")[0]
    if words[0] in ("check", "start"):  # the manual's addresses are not ours
        assert Path(words[1], "link.toml").exists(), words
        parse(words)
    elif any(word.startswith(("hf:", "timm:")) for word in words):  # these need a download
        parse(words)
    elif words[-1].startswith("--help"):
        with pytest.raises(SystemExit, match=r"^0$"):
            main(words)
    else:
        assert main(words) == 0, words


def make(words):
    if not shutil.which("make"):
        pytest.skip("needs make")
    done = command("make", "-n", *words, cwd=CHECKOUT, env={"PATH": os.environ["PATH"]})
    # make accepts the name of any file or folder, and then has nothing to do.
    assert done.returncode == 0 and "Nothing to be done" not in done.stdout, (
        done.stderr + done.stdout
    )
    for program, rest in re.findall(r"\.venv/bin/(lipfed|pytest) (.*)", done.stdout):
        arguments = shlex.split(rest)
        if program == "lipfed":
            lipfed(arguments)
        elif "-m" in arguments:
            used = set(arguments[arguments.index("-m") + 1].split()) - {"not", "and", "or"}
            markers = PROJECT["tool"]["pytest"]["ini_options"]["markers"]
            assert used <= {marker.split(":")[0] for marker in markers}, f"No such marker: {used}"


def pip(words):
    verb, target = (word for word in words if word != "-e")
    name, _, extras = target.removesuffix("]").partition("[")
    assert verb == "install" and name in (".", PROJECT["project"]["name"]), words
    for extra in filter(None, extras.split(",")):
        assert extra in PROJECT["project"]["optional-dependencies"], f"No such extra: {extra}"


class Parsed(Exception):
    """Stops a script once it has accepted its arguments."""


def parse_arguments_of(module, words):
    """Start `python -m module words`, and stop before any work."""
    parse = ArgumentParser.parse_args

    def parse_and_stop(*arguments):
        parse(*arguments)
        raise Parsed

    with (
        patch.object(ArgumentParser, "parse_args", parse_and_stop),
        patch.object(sys, "argv", [module, *words]),
        warnings.catch_warnings(action="ignore"),  # that the module is already imported
        pytest.raises(Parsed),
    ):
        runpy.run_module(module, run_name="__main__", alter_sys=True)


def python(words):
    if words[0] != "-m":
        done = command(sys.executable, *words, cwd=".")
        assert done.returncode == 0, done.stderr
    elif words[1] in RUN_BY_A_TEST:
        tests = (file.read_text("utf-8") for file in CHECKOUT.glob("tests/**/test_*.py"))
        assert any(f"def {RUN_BY_A_TEST[words[1]]}(" in text for text in tests)
        assert find_spec(words[1]), f"No module {words[1]}"
    else:  # tests/experiments runs every script
        assert words[1].startswith("experiments."), f"No test runs {words[1]}"
        parse_arguments_of(words[1], words[2:])


# Flower's commands are parsed and never started, since the manual's addresses are not ours.
def flwr(words):
    from flwr.cli.app import typer_click_object as subcommand
    from flwr.cli.flower_config import read_superlink_connection
    from flwr.cli.run.run import _parse_federation_config_overrides
    from flwr.cli.typing import SuperLinkConnection
    from flwr.common.config import get_fused_config_from_dir, parse_config_args

    while hasattr(subcommand, "commands"):
        subcommand, words = subcommand.commands[words[0]], words[1:]
    context = subcommand.make_context("flwr", words)
    assert not context.args, f"Flower does not know {context.args}"
    options = context.params
    name = options["superlink"]
    connection = (
        read_superlink_connection(name)
        if name
        else SuperLinkConnection(name="local", address=":local:")
    )
    if subcommand.name == "run":
        _parse_federation_config_overrides(options["federation_config_overrides"], connection)
        given = parse_config_args(list(options["run_config_overrides"] or []))
        get_fused_config_from_dir(CHECKOUT / options["app"], given)
        given.pop("resume", None)
        if "score" in given:
            check_columns(audit_settings(given, DEPLOYED))
        else:
            resolve_settings(by_setting_name(given))


def flower_superlink(words):
    from flwr.superlink.cli.flower_superlink import _parse_args_run_superlink

    options = _parse_args_run_superlink().parse_args(words)
    for file in (options.ssl_ca_certfile, options.ssl_certfile, options.ssl_keyfile):
        assert Path(file).exists(), f"No earlier step makes {file}"


def flower_supernode(words):
    from flwr.common.config import parse_config_args
    from flwr.supernode.cli.flower_supernode import _parse_args_run_supernode

    options = _parse_args_run_supernode().parse_args(words)
    NodeConfig.parse(parse_config_args([options.node_config]))


BLOCKS = {
    "sh": shell_block,
    "bash": shell_block,
    "python": lambda code: exec(code, {}),
    "toml": toml_block,
    "text": text_block,
    "output": lambda printed: None,  # what a command prints, which a short run would not repeat
}
PROGRAMS = {
    "export": export,
    "lipfed": lipfed,
    "make": make,
    "pip": pip,
    "python": python,
    "flwr": flwr,
    "flower-superlink": flower_superlink,
    "flower-supernode": flower_supernode,
}
