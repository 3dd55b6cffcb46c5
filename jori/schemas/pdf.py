"""Settings of the pdf and benchmark flows."""

from typing import Any, ClassVar, Literal, get_args

from pydantic import Field

from jori.schemas.base import Settings
from jori.schemas.models import Role
from jori.schemas.recipe import DedupSettings, ExcludeSettings, ModelRecipeSettings, RecipeModels

BasicType = Literal["structure", "specific_text", "table_or_figure", "list_or_count"]
ReasoningType = Literal["integration", "comparison", "cause", "calculation"]
CrossPageType = Literal["integration", "comparison", "calculation", "list_or_count"]
QUESTION_TYPES = (*get_args(BasicType), *get_args(ReasoningType))
MAX_CHUNK_PAGES = 32
NumberKind = Literal["resident", "foreigner", "passport", "licence", "card", "account"]


class PdfModels(RecipeModels):
    """The reader makes Markdown, the writer questions, and the verifier checks them. `default` fills the first two."""

    reader: Role = Role()
    writer: Role = Role()
    verifier: Role = Role()


class PdfModelsWithThinker(PdfModels):
    """The reader makes Markdown, the writer questions and the thinker traces. `default` fills all but the verifier."""

    thinker: Role = Role()


class DownloadSettings(Settings):
    """PDFs that the source gives by their addresses."""

    timeout: float = Field(60, gt=0, le=3600, description="Seconds that one download may take.")
    max_mb: float = Field(100, gt=0, le=512, description="Largest download.")
    allow_private_hosts: bool = Field(False, description="Also download from private and loopback addresses.")
    crawl: str | None = Field(
        None, description="The crawl that a table's rows point into, such as s3://commoncrawl. Its copies come first."
    )
    truncated: bool = Field(False, description="Download a PDF of which a WARC in the source has only the start.")


class RenderSettings(Settings):
    """From files to page images."""

    longest_side: int = Field(1600, ge=256, le=4096, description="Pixels along a page's longer side.")
    max_pages: int = Field(2000, ge=1, le=20_000, description="A longer document is rejected.")
    timeout: float = Field(60, gt=0, le=3600, description="Seconds that one page may take.")
    pattern: str | None = Field(
        None,
        description="For page images: a regular expression on the path, with the groups document and page. "
        "null makes each folder a document.",
    )


class MarkdownSettings(Settings):
    """From page images to Markdown."""

    text_layer: bool = Field(False, description="Take a sound text layer instead of asking the reader.")
    straighten: bool = Field(True, description="Let the reader have a sideways page turned.")
    max_tokens: int = Field(8192, ge=16, le=65_536, description="Longest reply for one page.")
    max_unread_share: float | None = Field(
        0.5, ge=0, le=1, description="A document goes if more of its pages than this have no Markdown."
    )


class ShownNumbers(Settings):
    """Personal data. Pixels cannot be masked, so the whole document goes."""

    reject: list[NumberKind] = Field(list(get_args(NumberKind)), description="The numbers that no page may show.")


class ChunkSettings(Settings):
    """The neighbouring pages that a question is about."""

    max_pages: int = Field(4, ge=1, le=MAX_CHUNK_PAGES, description="Most pages in a chunk.")


class QuestionSettings(Settings):
    """Writing and verifying questions."""

    min_confidence: float | None = Field(0.7, ge=0, le=1, description="Lowest confidence of a passing verdict.")
    max_tokens: int = Field(2048, ge=16, le=65_536, description="Longest reply of the writer or the verifier.")


class ChunkQuestionSettings(QuestionSettings):
    """Writing and verifying questions."""

    per_chunk: int = Field(3, ge=0, le=4, description="Questions about each chunk, each of another type.")
    unanswerable: float = Field(
        0.1, ge=0, le=1, description="Share of the verified questions that get a twin which the pages do not answer."
    )


class CrossPageSettings(Settings):
    """Questions that need pages far apart, asked with the whole document."""

    questions: int = Field(2, ge=0, le=4, description="Questions per document, or per set of a longer one's pages.")
    min_distance: int = Field(
        5, ge=1, le=1000, description="Least difference between the first and the last page that a question needs."
    )
    max_pages: int = Field(
        32, ge=2, le=256, description="Most pages in a request. A longer document gives several sets of pages."
    )


class ThinkingSettings(Settings):
    """Thinking traces for the verified questions, in the table `traces`."""

    enabled: bool = Field(False, description="Have the thinker solve each question, and the verifier check its trace.")
    max_tokens: int = Field(8192, ge=16, le=65_536, description="Longest reply of the thinker.")


class Scorers(Settings):
    """fastText models with the labels __label__0 to __label__5, each for one language."""

    ko: str | None = Field(None, description="The file that scores Korean.")
    en: str | None = Field(None, description="The file that scores English.")


class EduSettings(Settings):
    """The gate on educational value, from 0 to 5."""

    min_score: float | None = Field(1.5, ge=0, le=5, description="Lowest score of a chunk that gets a question.")
    samples: int = Field(
        5000, ge=100, le=100_000, description="Chunks of a language that the writer labels to train a scorer on."
    )
    labels: str | None = Field(None, description="A CSV with the columns text and score, to train scorers on instead.")
    scorer: Scorers = Scorers()


class ExcludeDocuments(ExcludeSettings):
    """Keeping test documents out of training data."""

    threshold: float = Field(
        0.8, ge=0.3, le=1, description="A document this similar to one in an OUTPUT of the benchmark flow goes too."
    )


class ItemSettings(Settings):
    """What the benchmark asks."""

    types: list[BasicType | ReasoningType] = Field(list(QUESTION_TYPES), min_length=1, description="Question types.")
    per_type: int = Field(1, ge=1, le=100, description="Most items of each type from one document.")


class DocumentSettings(ModelRecipeSettings):
    OPERATIONAL: ClassVar[dict[str, Any]] = ModelRecipeSettings.OPERATIONAL | {"download": {"timeout"}}

    models: PdfModels = PdfModels()
    language: Literal["auto", "ko", "en"] = Field("auto", description="The documents' language; auto goes by each.")
    download: DownloadSettings = DownloadSettings()
    render: RenderSettings = RenderSettings()
    markdown: MarkdownSettings = MarkdownSettings()
    pii: ShownNumbers = ShownNumbers()
    exclude: ExcludeDocuments = ExcludeDocuments()
    dedup: DedupSettings = DedupSettings()
    chunks: ChunkSettings = ChunkSettings()
    questions: QuestionSettings = QuestionSettings()


class PdfSettings(DocumentSettings):
    models: PdfModelsWithThinker = PdfModelsWithThinker()
    questions: ChunkQuestionSettings = ChunkQuestionSettings()
    cross_page: CrossPageSettings = CrossPageSettings()
    thinking: ThinkingSettings = ThinkingSettings()
    edu: EduSettings = EduSettings()


class BenchmarkSettings(DocumentSettings):
    items: ItemSettings = ItemSettings()
