"""The report page in Chromium, at laptop and phone widths."""

import html
import json
import re
import shutil
import subprocess

import pytest
from reports.helpers import MARKUP, build_report_from, write_fake_run, write_fake_runs

from ogive.experiments.reports.output import render_html

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = (
    *("--headless", "--no-sandbox", "--disable-gpu", "--disable-quic", "--no-first-run"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
)
# A headless window has a minimum width above a phone's, so use an iframe.
FRAME = '<iframe width="{}" height="800" srcdoc="{}"></iframe>'
MEASURE_SCRIPT = """<pre></pre><script>
onload = () => document.querySelector("pre").textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].map(({contentDocument: page}) => ({
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    cut: [...page.querySelectorAll(".pair + .scrolls")].map(
      box => box.scrollWidth - box.clientWidth),
    text: page.body.innerText,
    foreign: page.querySelectorAll("script, [src]:not([src^='data:'])").length,
    lost: [...page.links].filter(link => !page.querySelector(link.getAttribute("href"))).length,
    charts: [...page.images].map(({naturalWidth, x, width}) => ({drawn: naturalWidth, x, width})),
  })))
</script>"""


@pytest.mark.skipif(CHROMIUM is None, reason="No Chromium is on PATH.")
def test_page_renders_without_overflow(tmp_path):
    env = f"</title></style><script>1</script>{'Long' * 30}-v0"
    write_fake_runs(tmp_path / "runs/a", [1, 2], env=env, variant=MARKUP)
    write_fake_runs(tmp_path / "runs/b", [2, 3], "fqf", env=env, risk="cvar:0.1")
    write_fake_run(tmp_path / "runs" / ("<b>" + "long" * 30), 1, "iqn", env=env, logs=1)
    page = html.escape(render_html(build_report_from(tmp_path / "runs")))
    frames = tmp_path / "frames.html"
    iframes = "".join(FRAME.format(width, page) for width in (1280, 360, 390))
    frames.write_text(f'<meta charset="utf-8">{iframes}{MEASURE_SCRIPT}', "utf-8")
    command = [CHROMIUM, *FLAGS, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    dom = subprocess.run([*command, frames.as_uri()], capture_output=True, check=True, timeout=600)
    measured = re.search("<pre>(.*)</pre>", dom.stdout.decode())[1]
    laptop, phone, wider_phone = json.loads(html.unescape(measured))
    for layout in (laptop, phone):
        assert layout["overflow"] == layout["foreign"] == layout["lost"] == 0
        assert MARKUP in layout["text"] and env in layout["text"]
        assert len(layout["charts"]) == 3
        assert all(chart["drawn"] and chart["width"] > 280 for chart in layout["charts"])
    assert wider_phone["cut"] == [0]
    columns = [len({curve["x"] for curve in layout["charts"][1:]}) for layout in (laptop, phone)]
    assert columns == [2, 1]
