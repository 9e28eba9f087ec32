"""Print a script that completes commands and flags. For bash: eval "$(abreast completion bash)" """

import argparse

from abreast.cli.commands import COMMANDS, parser_of
from abreast.cli.flags import Parser

_BASH = """\
_abreast() {{
    local word=${{COMP_WORDS[COMP_CWORD]}} words=
    if [ "$COMP_CWORD" = 1 ]; then
        words="{commands}"
    elif [[ $word == -* ]]; then
        case ${{COMP_WORDS[1]}} in
{cases}
        esac
    fi
    COMPREPLY=($(compgen -W "$words" -- "$word"))
}}
complete -o default -F _abreast abreast"""


def add_flags(parser: Parser) -> None:
    parser.add_argument("shell", choices=["bash", "zsh", "fish"])


def run(values: argparse.Namespace) -> None:
    flags = {name: [flag for flag in parser_of(name).takes_values() if flag[1] == "-"] for name in COMMANDS}
    if values.shell == "fish":
        print(f"complete -c abreast -f -n __fish_use_subcommand -a '{' '.join(flags)}'")
        for name, own in flags.items():
            options = " ".join(f"-l {flag[2:]}" for flag in own)
            print(f"complete -c abreast -n '__fish_seen_subcommand_from {name}' {options}")
        return
    if values.shell == "zsh":
        print("autoload -Uz bashcompinit && bashcompinit")
    cases = "\n".join(f'            {name}) words="{" ".join(own)}" ;;' for name, own in flags.items())
    print(_BASH.format(commands=" ".join(flags), cases=cases))
