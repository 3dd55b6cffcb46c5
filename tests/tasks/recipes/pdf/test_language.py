import subprocess
import sys
import unicodedata

import pypdfium2
import pytest

from jori.tasks.data.text.prompt_language import language_of

KOREAN = "올해 해외직접투자는 지난해보다 줄었으며, 제조업의 감소 폭이 가장 컸다. "
ENGLISH = "The model is trained on a large corpus and evaluated with the usual benchmarks. "
FIGURES = "| 2021 | 1,204.5 | △3.2 | 17% |\n" * 80
TEXTS = {
    "ko": [
        KOREAN,
        "목차",
        unicodedata.normalize("NFD", KOREAN),
        "| 연도 | 금액 | 증감 | 비율 |\n|---|---|---|---|\n" + FIGURES,
        "<table><tr><th>연도</th></tr>" + '<tr><td colspan="2">12</td></tr>' * 80 + "</table>",
        KOREAN * 2 + ENGLISH * 6,
        "第1條 ①大韓民國은 民主共和國이다. ②大韓民國의 主權은 國民에게 있고, 모든 權力은 國民으로부터 나온다.",
        "넓이는 " + r"$\frac{ab}{cd} + \sin xy$ " * 30,
        "출처: " + "https://example.com/reports/annual/summary.html " * 10,
        ENGLISH * 500 + KOREAN * 3000,
    ],
    "en": [
        "",
        FIGURES,
        "| Year | Revenue | Change | Share |\n" + FIGURES,
        ENGLISH,
        "Annual Report",
        ENGLISH * 5 + "Kimchi (김치) and tofu (豆腐) are served.",
        "Let α + β = γ, where Δ and λ are small.",
        "René Müller, José García and Ludwig van Beethoven went to a café in Los Angeles for the day.",
        "Offices: Los Angeles, Las Vegas",
        "def area(width, height):\n    return width * height",
        KOREAN * 20 + ENGLISH * 3000,
    ],
    "other": [
        "今年の海外直接投資は昨年より減少し、製造業の落ち込みが最も大きかった。",
        "今年的对外直接投资比去年减少，其中制造业降幅最大。",
        "韓国語では「김치」と書きます。これは白菜の漬物で、毎日の食事に欠かせません。",
        "| 年度 | 金额 | 增减 | 比率 |\n" + FIGURES,
        "Les investissements ont diminué cette année, et la baisse est plus forte dans le secteur industriel.",
        "Die Investitionen sind in diesem Jahr gesunken, und der Rückgang ist in der Industrie am stärksten.",
        "La inversión cayó este año, y la caída fue mayor en el sector de las manufacturas.",
        "Инвестиции в этом году сократились, особенно в промышленности.",
        "Đầu tư trực tiếp ra nước ngoài năm nay giảm so với năm ngoái.",
        "การลงทุนในปีนี้ลดลงจากปีที่แล้ว",
    ],
}


@pytest.mark.parametrize("language", TEXTS)
def test_languages(language):
    assert [text[:60] for text in TEXTS[language] if language_of(text) != language] == []


def test_numba_is_not_imported():
    code = "import sys, jori.tasks.data.text.prompt_language; sys.exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_real_documents(shared):
    files = [file for file in (shared / "data/pdf").glob("*.pdf") if "broken" not in file.name]
    assert len(files) == 16
    for file in files:
        with pypdfium2.PdfDocument(file) as document:
            text = "\n".join(page.get_textpage().get_text_range() for page in document)
        assert language_of(text) == file.name[:2], file.name
