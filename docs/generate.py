"""MkDocs hooks: the references that come from the code, and the examples beside the pages."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import typer
import yaml
from mkdocs.structure.files import File, Files

from ogive.cli.app import app
from ogive.config import families, schema
from ogive.config.files import serialize_settings
from ogive.config.resolve import resolve_settings

ROOT = Path(__file__).parents[1]
LEADS = {"dppo": "continuous", "fqf": "discrete", "d4pg": "continuous", "xqc": "continuous"}
PRIVATE_MODULE = re.compile(r"\bogive\.(?:[a-z_]+\.)+(?=[A-Z])")
TYPE_CELL = re.compile(r"<td>\s*<code>(?:(?!</td>).)*</code>\s*</td>", re.S)
SECTIONS = {
    "Every agent": schema.Settings,
    "Policy gradients": families.PolicyGradientSettings,
    "Off-policy agents": families.OffPolicySettings,
    "Q-learning": families.QLearningSettings,
    "Both actor-critics": families.ContinuousControlSettings,
    "Deterministic actor-critic": families.ActorCriticSettings,
    "Soft actor-critic": families.SoftActorCriticSettings,
}


def settings() -> Iterator[str]:
    yield "\n<style>td code, td:last-child { white-space: nowrap; }</style>"
    leads = [resolve_settings(algo, {}, {actions}) for algo, actions in LEADS.items()]
    for title, kind in SECTIONS.items():
        shown = {lead.algo: serialize_settings(lead) for lead in leads if isinstance(lead, kind)}
        yield f"\n## {title}\n"
        yield "| Setting | Meaning | Default |\n|---|---|---|"
        for name in kind.__annotations__:
            field = kind.model_fields[name]
            choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
            listed = f" One of {', '.join(f'`{each}`' for each in choices)}." if choices else ""
            yield f"| `{name}` | {field.description}{listed} | {defaults(name, shown)} |"


def defaults(name: str, agents: dict[str, dict[str, Any]]) -> str:
    values = {
        algo: f"`{yaml.dump([each[name]], default_flow_style=True).strip()[1:-1]}`"
        for algo, each in agents.items()
    }
    if len(distinct := set(values.values())) == 1:
        return distinct.pop()
    return "<br>".join(f"{algo}:&nbsp;{value}" for algo, value in values.items())


def commands() -> Iterator[str]:
    group: Any = typer.main.get_command(app)
    for name, command in group.commands.items():
        context = command.context_class(command, info_name=f"ogive {name}", terminal_width=78)
        yield f"\n## `ogive {name}`\n\n```text\n{command.get_help(context)}\n```"


def on_files(files: Files, config: Any) -> Files:
    for example in ROOT.glob("examples/*.*"):
        files.append(File.generated(config, f"examples/{example.name}", abs_src_path=str(example)))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    more = {"settings.md": settings, "commands.md": commands}.get(page.file.src_uri, list)
    return "\n".join([markdown.replace("](../examples/", "](examples/"), *more()])


def on_page_content(html: str, page: Any, **_: Any) -> str:
    """Keep private types and modules off the API page. The descriptions say what to pass."""
    if page.file.src_uri != "api.md":
        return html
    shorten_anchors(page.toc)
    html = TYPE_CELL.sub(
        lambda cell: "<td></td>" if PRIVATE_MODULE.search(cell[0]) else cell[0], html
    )
    return PRIVATE_MODULE.sub("", html)


def shorten_anchors(entries: Any) -> None:
    for entry in entries:
        entry.id = PRIVATE_MODULE.sub("", entry.id)
        shorten_anchors(entry.children)
