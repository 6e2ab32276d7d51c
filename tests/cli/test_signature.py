"""How a function's signature becomes a command."""

from pathlib import Path
from typing import Annotated, NamedTuple

import pytest
from click.testing import CliRunner

from ebmdsl.cli.main import COMMANDS, app
from ebmdsl.cli.signature import Argument, Option, as_command, flag, one_of


class Group(NamedTuple):
    names: Annotated[list[str] | None, Option("NAME", "", ["--name"])] = None
    mean: Annotated[bool | None, Option(None, "")] = None
    step_size: Annotated[float, Option("X", "")] = 0.5


def parsed(line):
    def command(
        paths: Annotated[list[Path], Argument("FILE...", "")],
        group: Group,
        on: Annotated[bool, flag("--on", "")] = False,
    ):
        found.extend([paths, group, on])

    found = []
    return CliRunner().invoke(as_command("c", command), line.split()).exit_code or found


def test_a_group_gets_its_options_and_their_defaults():
    assert parsed("a") == [[Path("a")], Group(None, None, 0.5), False]
    given = parsed("a --name x --no-mean b --name y --step-size -2 --on")
    assert given == [[Path("a"), Path("b")], Group(["x", "y"], False, -2.0), True]
    assert parsed("") == parsed("a --step-size big") == parsed("a --no-on") == 2


def test_a_value_that_is_no_choice_is_refused_with_the_choices():
    def command(side: Annotated[str | None, one_of(["left", "right"], "")] = None):
        print(side)

    outputs = [CliRunner().invoke(as_command("c", command), line.split()) for line in ("", "--side left", "--side up")]
    assert [result.output for result in outputs[:2]] == ["None\n", "left\n"]
    assert outputs[2].exit_code == 2 and "'up' is not one of 'left', 'right'" in outputs[2].output


@pytest.mark.parametrize("name", COMMANDS)
def test_the_groups_of_a_command_share_no_name(name):
    command = app.commands[name]
    for words in ([own.name for own in command.params], [word for own in command.params for word in own.opts]):
        assert len(set(words)) == len(words)
    assert command.help and all(own.help for own in command.params)
