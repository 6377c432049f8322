import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest

import mijax
from mijax.plot import write_report

MATHTEXT, MARKUP = r"$\frac$_1", "_</svg><script>&amp;"
SAMPLE_COUNT = 120
BATCH = pd.Series(["first", "second"] * (SAMPLE_COUNT // 2), name="batch")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        if data.strip():
            self.texts.append((self.lasttag, data.strip()))

    def get_texts(self, tag):
        return [text for parent, text in self.texts if parent == tag]


@pytest.fixture(scope="module")
def data():
    values = np.random.default_rng(0).normal(size=(SAMPLE_COUNT, 30))
    values[:, 1] += 3 * values[:, 0]
    values[:, 3] += 3 * values[:, 2] ** 2
    values[:, 5] += 2 * values[:, 4] * np.where(BATCH == "first", 1, -1)
    values[:, 6:18] += 1.5 * values[:, [18]]
    return pd.DataFrame(values, columns=[MATHTEXT, MARKUP, "基因", *(f"G{index}" for index in range(3, 30))])


@pytest.fixture
def render_report(tmp_path):
    def render(*arguments, **options):
        write_report(tmp_path / "report.html", *arguments, **options)
        return Page(tmp_path / "report.html")

    return render


def test_scan_report_has_findings_first_and_keeps_names_as_text(data, render_report):
    result = mijax.scan(data)
    page = render_report(result, data, name="<img src=x>", color_by=BATCH)
    assert page.get_texts("h1") == ["<img src=x>"]
    assert (page.get_texts("h2")[0], page.get_texts("h2")[-1]) == ("What was found", "Settings")
    assert page.get_texts("p")[1].startswith(f"{len(result.edges)} of 435 tested pairs are associated")
    assert any(
        text.startswith("The clearest non-monotone pair: 基因") for text in page.get_texts("figcaption")
    )
    assert page.tags.count("svg") == 6 and not {"script", "img", "link"} & set(page.tags)
    assert all(re.match("#|data:", link) for link in page.links)
    assert {MATHTEXT, MARKUP, "基因"} <= set(page.get_texts("td")) & set(page.get_texts("text"))
    assert {"batch", "first", "second"} <= set(page.get_texts("text"))


def test_adjusted_report_draws_adjusted_values_or_says_that_it_cannot(data, render_report):
    result = mijax.scan(data, covariates=BATCH, top=1)._replace(sampled_log10_pvalues=[])
    page = render_report(result, data, covariates=BATCH, color_by="batch")
    assert f"{MARKUP} (adjusted)" in page.get_texts("text")
    page = render_report(data=data, **result._asdict())
    assert MARKUP in page.get_texts("text") and "NOT adjusted" in page.get_texts("figcaption")[0]


def test_report_reads_covariates_from_the_annotations(data, render_report):
    anndata = pytest.importorskip("anndata")
    cells = anndata.AnnData(data.rename(index=str), obs=BATCH.rename(index=str).to_frame())
    result = mijax.scan(cells, covariates="batch", top=1)
    page = render_report(result, cells, sampled_log10_pvalues=[])
    assert f"{MARKUP} (adjusted)" in page.get_texts("text")


def test_report_labels_the_categories_of_a_second_matrix(data, render_report):
    traits = pd.DataFrame({"status": np.where(data["G20"] > 0, "relapse", "remission")})
    page = render_report(mijax.scan(data, against=traits), data, against=traits, sampled_log10_pvalues=[])
    assert {"relapse", "remission", "G20"} <= set(page.get_texts("text"))


def test_comparison_report_draws_the_top_pair_in_each_group(data, render_report):
    result = mijax.compare(data, by=BATCH)
    page = render_report(result, data, by=BATCH, sampled_log10_pvalues=[])
    assert "differ between first and second" in page.get_texts("p")[0]
    assert "The top flip: G4 and G5." in page.get_texts("figcaption")
    top = result.edges.iloc[0]
    titles = {f"{group}: ρ = {top[f'spearman_{group}']:.2f}" for group in ("first", "second")}
    assert titles <= set(page.get_texts("text"))


def test_adjusted_comparison_report_omits_the_groups_that_were_not_compared(data, render_report):
    groups = BATCH.mask(BATCH.index < 10, "third").mask(BATCH.index >= 115)
    options = {"by": groups, "covariates": data["G29"].rename("age")}
    result = mijax.compare(data.iloc[:, :8], groups=["second", "first"], top=1, **options)
    texts = render_report(result, data.iloc[:, :8], sampled_log10_pvalues=[], **options).get_texts("text")
    assert texts.count("G4 (adjusted)") == 2 and not any("third" in text for text in texts)


def test_grouped_scan_report_counts_the_edges_of_each_group(data, render_report):
    result = mijax.scan(data, groupby=BATCH)
    page = render_report(result, data, by=BATCH, sampled_log10_pvalues=[])
    counts = result.edges["group"].value_counts()
    paragraphs = " ".join(page.get_texts("p"))
    assert all(f"{group}: {count} pairs in 60 samples" in paragraphs for group, count in counts.items())
    assert f"Examples in {result.edges.loc[result.edges['mi'].idxmax(), 'group']}" in page.get_texts("h2")


def test_modules_report_lists_the_hubs(data, render_report):
    modules = mijax.find_modules(data)
    page = render_report(modules, data, color_by=BATCH)
    assert page.get_texts("td") == ["0", str((modules.labels == 0).sum()), ", ".join(modules.hubs["gene"])]


def test_report_without_edges_says_so(render_report):
    page = render_report(edges=pd.DataFrame(columns=["source", "target"]), summary={"fdr": 0.05})
    assert page.get_texts("p") == ["No pair is significant at a false discovery rate of 5%."]


def test_report_formats_pvalues_that_underflow(render_report):
    columns = {"mi": 1.0, "spearman": 0.9, "pvalue": 0.0, "log10_pvalue": np.log10(2.5) - 1000}
    page = render_report(edges=pd.DataFrame({"source": ["a"], "target": "b", **columns}), summary={})
    assert "2.5e-1000" in page.get_texts("td")


def test_write_report_raises_for_bad_arguments_and_writes_nothing(data, tmp_path):
    result = mijax.scan(data)
    with pytest.raises(mijax.InputError, match="html"):
        write_report(tmp_path / "report.pdf", result)
    with pytest.raises(mijax.InputError, match="result must come from"):
        write_report(tmp_path / "report.html", result.edges)
    with pytest.raises(mijax.InputError, match="color_by"):
        write_report(tmp_path / "report.html", result, data, color_by="absent")
    assert not any(tmp_path.iterdir())
