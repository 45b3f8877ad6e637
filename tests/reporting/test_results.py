"""Statistics, tables and reports, on made-up counts whose answers are known."""

import html
import json
import os
import re
import shutil
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from support import command

import lipfed_flwr
from lipfed_flwr import InputError, Task
from lipfed_flwr.cli import main
from lipfed_flwr.config.resolve import resolve_settings
from lipfed_flwr.data.layouts import layout_of
from lipfed_flwr.metrics.evidence import Evidence
from lipfed_flwr.metrics.tally import Tally
from lipfed_flwr.reporting import figures
from lipfed_flwr.reporting.document import Table
from lipfed_flwr.reporting.markup import latex, markdown
from lipfed_flwr.reporting.report import write_report
from lipfed_flwr.reporting.sweep import sweep_document
from lipfed_flwr.reporting.tuning import tuning_verdict
from lipfed_flwr.reporting.verdict import findings_over_seeds
from lipfed_flwr.storage.recorder import Recorder
from lipfed_flwr.storage.sweep_layout import SweepLayout, Tuning

HOSTILE = ["<script>alert(1)</script>", "=HYPERLINK(1)", r"50% $x$ & \input{a}_b|c"]


def made_up_sweep(
    path, tpr_of, methods, seeds=(0, 1, 2), clients=("A", "B"), groups=("x", "y"), size=1000
):
    """Write a sweep in which `tpr_of(method, seed)` holds, with `size` test examples a cell."""
    task = Task(clients=clients, labels=groups, groups=groups, input_shape=(1,))
    table = resolve_settings({}).as_table()
    layout = SweepLayout(methods=methods, seeds=seeds, varied_setting=None, settings={"": table})
    for slot in layout.slots():
        own = {"method": slot.method, "out": str(path / slot.folder)}  # the methods are made up
        settings = resolve_settings({"seed": slot.seed}).model_copy(update=own)
        (path / slot.folder).mkdir(parents=True)
        folder = Recorder(settings, task, False, lambda *_: {})
        folder.begin(None, {})
        tpr = np.array(tpr_of(slot.method, slot.seed))
        for round in (1, 2):
            tally = Tally(np.full(tpr.shape, size), np.rint(size / 2 * round * tpr).astype(int))
            evidence = Evidence(layout_of(task, None), tally, 20)
            folder.add_round(round, 1.0, {}, [])
            folder.record_scores(round, evidence.counts.metrics(), [])
        folder.complete({}, tally, None, {}, [])
    (path / "sweep.json").write_text(layout.model_dump_json())
    return lipfed_flwr.load(path)


def known_tpr(method, seed):
    best, worst = {
        "fedavg": (0.9, 0.5),
        "up": (0.9, 0.6),
        "down": (0.6, 0.49),
        "mixed": (0.84, 0.52),
    }[method]
    worst += 0.01 * seed + 0.002 * seed * (method == "up")
    return [[best, best], [worst, worst + 0.1]]


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    return made_up_sweep(
        tmp_path_factory.mktemp("sweep"), known_tpr, ["fedavg", "up", "down", "mixed"]
    )


def test_with_endless_test_data_means_and_paired_differences_agree_with_scipy(tmp_path):
    sweep = made_up_sweep(tmp_path, known_tpr, ["fedavg", "up"], size=10**13)
    values = sweep.comparison.pivot(index="seed", columns="method", values="subgroup_discrepancy")
    assert values["fedavg"].tolist() == pytest.approx([0.35, 0.34, 0.33])
    fedavg = sweep.summary.set_index("method").loc["fedavg"]
    assert fedavg["subgroup_discrepancy_high"] == pytest.approx(0.34 + 4.302653 * 0.01 / 3**0.5)

    up, expected = sweep.differences.iloc[0], stats.ttest_rel(values["up"], values["fedavg"])
    interval = up["subgroup_discrepancy_low"], up["subgroup_discrepancy_high"]
    assert interval == pytest.approx(tuple(expected.confidence_interval()))
    cell = sweep.subgroups.set_index(["method", "client", "group"]).loc["fedavg", "B", "x"]
    reach = 4.302653 * 0.01 / 3**0.5
    assert (cell["tpr"], cell["low"]) == pytest.approx((0.51, 0.51 - reach), abs=1e-4)


def test_seeds_that_agree_on_26_examples_are_as_unsure_as_one_seed(tmp_path):
    def tpr(method, seed):
        return np.full((2, 2), (22 + (method == "luck")) / 26)

    sweep = made_up_sweep(tmp_path, tpr, ["fedavg", "luck"], seeds=range(8), size=26)
    cell = sweep.subgroups.iloc[0]
    wilson = stats.binomtest(22, 26).proportion_ci(method="wilson")
    assert (cell["low"], cell["high"]) == pytest.approx(tuple(wilson), abs=1e-4)
    summary, change = sweep.summary.iloc[0], sweep.differences.iloc[0]
    assert summary["accuracy_high"] - summary["accuracy_low"] > 0.12
    assert (
        change["accuracy_low"] < 0 < change["accuracy"] and change["worst_subgroup_p_value"] > 0.3
    )


def test_names_that_differ_in_the_middle_stay_apart_and_a_missing_font_is_named(
    tmp_path, monkeypatch
):
    names = [
        f"University Hospital of {city}, Department of Cardiology" for city in ("Oslo", "Bern")
    ]
    short = figures.shortened([*names, "x" * 99], 24)
    assert "Oslo" in short[0] and "Bern" in short[1] and max(map(len, short)) <= 24

    sweep = made_up_sweep(tmp_path, known_tpr, ["fedavg"], [0], clients=("A", "\U00100000"))
    monkeypatch.setattr(figures, "CHARTS", {"heat-map": figures.CHARTS["heat-map"]})
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # Matplotlib warns when it draws an empty box
        [notice] = write_report(sweep)
    assert "\U00100000" in notice and notice[:20] in (tmp_path / "report.html").read_text()


def test_levelling_down_is_flagged_and_never_named_the_winner(sweep):
    assert sweep.differences["levels_down"].tolist() == ["no", "only", "mostly"]
    up = sweep.differences.iloc[0]
    changes = up[["worst_subgroup_tpr", "accuracy", "subgroup_discrepancy"]].tolist()
    assert changes == pytest.approx([0.102, 0.051, -0.102]) and up["p_value"] < 0.05
    _, helped, start = sweep_document(sweep).answer
    assert all(figure in helped for figure in ("up ", "0.102", "30%", "+10.2", "+5.1"))
    assert helped.endswith("down.") and "x at B" in start
    assert findings_over_seeds(sweep.variants[0]).rows == [("B", "3 of 3")]


def test_without_fedavg_the_answer_still_names_the_narrowest_gap(tmp_path):
    sweep = made_up_sweep(tmp_path, known_tpr, ["up", "mixed"], [0, 1, 2])
    means = sweep.comparison.groupby("method")["subgroup_discrepancy"].mean()
    first = sweep_document(sweep).answer[0]
    assert first.startswith(means.idxmin()) and f"{means.min():.3f}" in first


def test_latex_and_markdown_mark_the_best_figure_unless_it_levels_down(sweep, no_charts):
    write_report(sweep)
    latex = (sweep.path / "tables/summary.tex").read_text()
    rows = {
        cells[0].strip(): cells for line in latex.splitlines() if (cells := line.split("&"))[1:]
    }
    best = [[name for name, row in rows.items() if "textbf" in row[at]] for at in (2, 3, 6)]
    assert sweep.summary.set_index("method")["subgroup_discrepancy"].idxmin() == "down"
    assert best == [["up"]] * 3 and max(len(title.strip()) for title in rows["Method"][:-1]) < 20
    assert "**" in (sweep.path / "tables/summary.md").read_text()


def test_runs_that_are_not_alike_and_unjudged_subgroups_are_pointed_out(sweep, tmp_path):
    folder = shutil.copytree(sweep.path, tmp_path / "sweep")
    summary, cells = folder / "up/seed-1/summary.json", folder / "up/seed-1/counts.npz"
    summary.write_text(summary.read_text().replace('"torch": "', '"torch": "0'))
    np.savez(cells, count=[[10, 1000], [1000, 1000]], correct=[[9, 900], [612, 712]])
    assert not sweep_document(sweep).warnings
    text = " ".join(str(lipfed_flwr.load(folder)).split())
    assert "differ in their software versions" in text and "differ in their data" in text
    assert text.count("too small to judge, up to 1 a run") == 1


def test_a_noisy_gain_is_called_chance(tmp_path):
    def tpr(method, seed):
        return [[0.9] * 2, [0.5 + (method == "luck") * [0.1, -0.05, 0.02][seed]] * 2]

    sweep = made_up_sweep(tmp_path, tpr, ["fedavg", "luck"])
    [luck] = sweep.differences.itertuples()
    assert luck.subgroup_discrepancy < 0 and luck.p_value > 0.05
    assert "more than chance" not in " ".join(sweep_document(sweep).answer)


def test_one_seed_has_an_interval_for_its_test_rows_in_words_but_none_in_the_files(tmp_path):
    sweep = made_up_sweep(tmp_path, known_tpr, ["fedavg", "up"], seeds=[0])
    *_, interval = re.findall(r"interval (\S+) to (\S+\d)", sweep_document(sweep).answer[1])
    rates = np.array([known_tpr(method, 0) for method in ("fedavg", "up")])
    reach = 100 * 2.04 * np.sqrt(2 * (rates * (1 - rates)).sum() / 1000) / 4  # both score the same
    assert [*map(float, interval)] == pytest.approx([5 - reach, 5 + reach], abs=0.4)
    assert sweep.differences[["accuracy_low", "p_value"]].isna().all(axis=None)


def test_each_row_of_the_first_picture_has_its_own_sampling_floor(tmp_path):
    sweep = made_up_sweep(
        tmp_path,
        lambda m, _: [[0.5 if m == "fedavg" else 1] * 2] * 2,
        ["fedavg", "up"],
        [0],
        size=50,
    )
    floors = [row[2].bar[3] for row in sweep_document(sweep).picture.rows]
    assert floors[0] > 0 == floors[1]


def test_an_exact_method_is_at_no_disadvantage_for_having_nothing_to_tune():
    layout = SweepLayout(methods=["mixed+adapt", "afl"], seeds=[0], settings={})
    [line] = tuning_verdict(Tuning.model_construct(tried={}), layout)
    assert "afl" in line and "mixed" not in line


def test_signs_and_line_breaks_in_names_stay_in_their_cell():
    table = Table("", ["Group"], [["age ≥ 65\n\nor a--b"]])
    assert r" age $\ge$ 65 or a-{}-b \\" in latex(table) and "65 or a--b |" in markdown(table)


def test_the_verdict_of_two_unlike_seeds_has_no_impossible_interval(tmp_path):
    def tpr(method, seed):
        return [[0.9] * 2, [0.2 + (method == "luck") * [0.6, -0.1][seed]] * 2]

    verdict = sweep_document(made_up_sweep(tmp_path, tpr, ["fedavg", "luck"], (0, 1))).answer
    intervals = re.findall(r"interval (\S+) to (\S+\d)", " ".join(verdict))
    assert np.array(intervals, float).tolist() == [[-1, 1], *[[-100, 100]] * 2]


def test_tables_and_figures_are_written_and_names_stay_text(tmp_path):
    sweep = made_up_sweep(
        tmp_path, lambda *_: np.eye(3) / 2 + 0.2, ["fedavg", "my_m:M"], [0], HOSTILE, HOSTILE
    )
    assert main(["report", str(tmp_path)]) == 0
    files = {path.name: path.read_bytes()[:4] for path in (tmp_path / "figures").iterdir()}
    assert files == {
        f"{name}.{kind}": start
        for name in ("discrepancy", "accuracy", "trade-off", "convergence", "heat-map")
        for kind, start in (("pdf", b"%PDF"), ("png", b"\x89PNG"))
    }
    assert len(list((tmp_path / "tables").iterdir())) == 9

    run = sweep.runs["fedavg/seed-0"]
    for page in ((tmp_path / "report.html").read_text(), run._repr_html_(), sweep._repr_html_()):
        assert "<script" not in page and "&lt;script&gt;" in page
    for file in (tmp_path / "tables/subgroups.csv", run.path / "subgroups.csv"):
        assert "'=HYPERLINK(1)" in pd.read_csv(file)["client"].tolist()
    assert run.tpr.index.tolist() == HOSTILE
    latex = (tmp_path / "tables/subgroups.tex").read_text()
    assert r"50\% \$x\$ \& \textbackslash{}input\{a\}\_b\textbar{}c" in latex
    assert r"\<script\>" in (tmp_path / "tables/subgroups.md").read_text()


def test_a_damaged_or_later_folder_is_explained(sweep, tmp_path):
    folder = shutil.copytree(sweep.path / "up/seed-0", tmp_path / "run")
    (folder / "counts.npz").write_bytes((folder / "counts.npz").read_bytes()[:99])
    with pytest.raises(InputError, match=r"counts\.npz"):
        _ = lipfed_flwr.load(folder).tpr
    (folder / "summary.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="later release"):
        lipfed_flwr.load(folder)


def test_a_seed_with_nothing_to_compare_does_not_hide_levelling_down(tmp_path):
    made_up_sweep(tmp_path, known_tpr, ["fedavg", "down"])
    for file in tmp_path.glob("*/seed-2/counts.npz"):
        np.savez(file, count=np.full((2, 2), 5), correct=np.full((2, 2), 3))
    [row] = lipfed_flwr.load(tmp_path).differences.itertuples()
    assert (row.levels_down, row.upper_end) == ("only", pytest.approx(-0.3))


def test_a_run_with_other_settings_is_left_out_and_outdated_tables_go(tmp_path, no_charts):
    write_report(made_up_sweep(tmp_path, known_tpr, ["fedavg"], seeds=[0]))
    file = tmp_path / "fedavg/seed-0/settings.toml"
    file.write_text(file.read_text().replace("tolerance = 0.18", "tolerance = 0.5"))
    sweep = lipfed_flwr.load(tmp_path)
    assert sweep.failures == {"fedavg/seed-0": "has tolerance 0.5, not 0.18"}
    write_report(sweep)
    assert [*tmp_path.glob("tables/*"), *tmp_path.glob("figures/*")] == []


def test_names_and_numpy_numbers_come_back_from_rounds_csv(tmp_path):
    names = ["+East", "007", "NA"]
    task = Task(clients=names, labels=["x"], groups=["x"], input_shape=(1,))
    folder = Recorder(resolve_settings({"out": tmp_path}), task, False, lambda *_: {})
    folder.begin(None, {})
    for client in range(3):
        folder.add_round(client + 1, 1.0, {"mine": np.float32(0.5)}, [client])
    folder.write([])
    rounds = lipfed_flwr.load(tmp_path).rounds
    assert rounds["missing_from_training"].tolist() == names and (rounds["mine"] == 0.5).all()


def test_charts_of_many_methods_stay_narrow_enough_to_read_in_the_page(sweep):
    charts = (draw for name, (draw, _) in figures.CHARTS.items() if name != "varied")
    assert max(draw(sweep.variants * 2).get_figwidth() for draw in charts) < 12


MEASURE = """<script>addEventListener("load", () => {
  document.querySelectorAll("details").forEach(section => section.open = true);
  const cells = [...document.querySelectorAll(".heat td:not(.name)")].map(c => c.getBoundingClientRect());
  const facts = {
    overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
    images: [...document.images].map(image => image.clientWidth / image.naturalWidth),
    requests: performance.getEntriesByType("resource").length,
    scripts: document.scripts.length,
    cells: cells.length,
    narrowest: Math.min(...cells.map(cell => cell.width)),
    answer: document.querySelector(".answer").getBoundingClientRect().bottom,
  };
  frameElement.insertAdjacentHTML("afterend", `<output>${JSON.stringify(facts)}</output>`);
})</script>"""


def test_reports_with_many_sites_and_groups_fit_a_real_browser(tmp_path, monkeypatch):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if not browser:
        pytest.skip("needs chromium on the PATH")
    monkeypatch.setattr(figures, "CHARTS", {"convergence": figures.CHARTS["convergence"]})
    tpr = np.random.default_rng(0).uniform(0.3, 1, (50, 5))
    clients = [*HOSTILE, *(f"General Hospital {index}" for index in range(47))]
    methods = ["fedavg", "method+lipfed"]
    sweep = made_up_sweep(tmp_path / "sweep", lambda *_: tpr, methods, [0], clients, list("abcde"))
    frames = ""  # both pages in one start of the browser, with no file to lean on
    for result in (sweep, sweep.runs["fedavg/seed-0"]):
        write_report(result)
        page = html.escape((result.path / "report.html").read_text() + MEASURE)
        frames += f'<iframe width="1200" height="800" srcdoc="{page}"></iframe>'
    (tmp_path / "pages.html").write_text(f'<meta charset="utf-8">{frames}')
    done = command(
        browser,
        *("--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"),
        *("--disable-component-update", "--disable-sync", "--disable-quic"),
        *["--no-sandbox"] * (os.geteuid() == 0),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path / 'profile'}",
        *("--dump-dom", (tmp_path / "pages.html").as_uri()),
        cwd=tmp_path,
        timeout=90,
    )
    for found, cells in zip(
        re.findall("<output>(.*?)</output>", done.stdout), (500, 250), strict=True
    ):
        facts = json.loads(found)
        assert (facts["overflow"], facts["requests"], facts["scripts"]) == (0, 0, 1)
        assert facts["cells"] == cells and facts["narrowest"] > 40
        assert facts["answer"] < 500
        assert len(facts["images"]) == (cells == 500) and all(w > 0.55 for w in facts["images"])
