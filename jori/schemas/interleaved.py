"""Settings of the interleaved recipe. A threshold of null turns its rule off."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from jori.schemas.base import Settings
from jori.schemas.recipe import DedupSettings, ImageSettings, Names, PiiSettings, RecipeSettings

Share = Annotated[float | None, Field(ge=0, le=1)]
Ratio = Annotated[float | None, Field(ge=0)]
Count = Annotated[int | None, Field(ge=0, le=10**9)]
StopWord = Annotated[str, Field(pattern=r"^\p{L}+$")]

KOREAN_STOP_WORDS = "의 다 이 는 에 을 한 년 하 은 를 했 고 에서 가 있 으로 인 월 로 되"
ENGLISH_STOP_WORDS = "the be to of and that have with"


class ColumnSettings(Settings):
    """Your names for the fields that jori reads. A dot reaches into an object, as in meta.url."""

    id: str = Field("id", description="The document's id.")
    url: str = Field("url", description="Where the document came from.")
    texts: str = Field("texts", description="The list of text blocks, null where an image stands.")
    images: str = Field("images", description="The parallel list of images, null where a text stands.")
    text: str = Field("text", description="The whole text, in rows that have no list of blocks.")
    alts: str = Field("alts", description="The parallel list of alt texts, if there is one.")


class LanguageSettings(Settings):
    """fastText language identification, on the whole text."""

    code: str = Field("ko", pattern="^[a-z]{2,3}$", description="The wanted language, as fastText names it.")
    min_score: Share = Field(0.9, description="Lowest probability of that language.")
    prefilter: bool = Field(True, description="Reject a WARC's pages unparsed if they are plainly in another language.")


class BlocklistSettings(Settings):
    """Your own lists. Each is a file or a folder, local or in S3."""

    urls: Names = Field([], description="Lists of domains and URL prefixes, as UT1's or hosts files.")
    words: Names = Field([], description="Lists with one word or phrase per line.")
    max_blocked_url: Count = Field(0, description="A listed URL counts 1, so null only measures.")
    max_blocked_words: Count = Field(0, description="Most occurrences of listed words.")


class RepetitionSettings(Settings):
    """Gopher's repetition rules. N-gram shares are of the text's characters."""

    max_duplicate_paragraphs: Share = Field(0.3, description="Share of paragraphs that repeat an earlier one.")
    max_duplicate_paragraph_chars: Share = Field(0.2, description="Share of characters in such paragraphs.")
    max_duplicate_lines: Share = Field(0.374, description="Share of lines that repeat an earlier one.")
    max_duplicate_line_chars: Share = Field(0.2, description="Share of characters in such lines.")
    max_top_2gram: Ratio = Field(0.282, description="Share taken by the commonest 2-gram.")
    max_top_3gram: Ratio = Field(0.228, description="Share taken by the commonest 3-gram.")
    max_top_4gram: Ratio = Field(0.185, description="Share taken by the commonest 4-gram.")
    max_duplicate_5grams: Ratio = Field(0.201, description="Share taken by repeats of 5-grams.")
    max_duplicate_6grams: Ratio = Field(0.184, description="Share taken by repeats of 6-grams.")
    max_duplicate_7grams: Ratio = Field(0.168, description="Share taken by repeats of 7-grams.")
    max_duplicate_8grams: Ratio = Field(0.154, description="Share taken by repeats of 8-grams.")
    max_duplicate_9grams: Ratio = Field(0.14, description="Share taken by repeats of 9-grams.")
    max_duplicate_10grams: Ratio = Field(0.127, description="Share taken by repeats of 10-grams.")


class QualitySettings(Settings):
    """Gopher's quality rules. Korean particles and endings count as words."""

    min_words: Count = Field(50, description="Fewest words.")
    max_words: Count = Field(100_000, description="Most words.")
    min_mean_word_length: Ratio = Field(1, description="Lowest mean of characters a word.")
    max_mean_word_length: Ratio = Field(6, description="Highest mean of characters a word.")
    max_hash_marks: Ratio = Field(0.1, description="Most # marks a token.")
    max_ellipses: Ratio = Field(0.1, description="Most ellipses a token.")
    min_alphabetic_share: Share = Field(0.7, description="Lowest share of tokens that hold a letter.")
    min_stop_words: Count = Field(2, description="Fewest different stop words.")
    stop_words: tuple[StopWord, ...] = Field(
        tuple(KOREAN_STOP_WORDS.split()), max_length=1000, description="Words that any real prose holds."
    )


class SentenceSettings(Settings):
    """C4's page rules. A sentence ends at a full stop, at a Korean final ending or with its line."""

    min_sentences: Count = Field(4, description="Fewest sentences.")
    max_lorem_ipsum: Count = Field(0, description="Most times that the filler 'lorem ipsum' may appear.")


class LineSettings(Settings):
    """FineWeb's and Gopher's rules on the shape of lines."""

    max_bullet_lines: Share = Field(0.9, description="Share of lines that start with a bullet.")
    max_ellipsis_lines: Share = Field(0.3, description="Share of lines that end in an ellipsis.")
    min_stopped_lines: Share = Field(None, description="Lowest share of lines that end in . ? or !")
    max_short_lines: Share = Field(0.67, description="Share of lines that are short.")
    short_line_chars: int = Field(15, ge=0, le=10_000, description="A line of at most this many characters is short.")
    max_repeated_chars: Share = Field(0.1, description="Share of characters in repeated lines, indentation aside.")
    max_line_breaks: Ratio = Field(0.196, description="Most line breaks a token; lists have many.")


class InterleavedImageSettings(ImageSettings):
    """Which images stay in a document, and how many it needs."""

    min_images: int = Field(1, ge=0, le=10**9, description="Fewest usable images.")
    min_side: int = Field(28, ge=0, le=10**9, description="Images with a side of fewer pixels are dropped.")
    max_aspect: float | None = Field(3.0, gt=1, description="Images of this aspect ratio or more are dropped.")
    max_repeats: int | None = Field(
        None, ge=1, le=10**9, description="Images in more different documents, such as logos, are dropped."
    )
    near_copies: bool = Field(False, description="For max_repeats, count resized and re-encoded copies as one image.")


class InterleavedSettings(RecipeSettings):
    """Cleans interleaved image-text web documents."""

    OPERATIONAL: ClassVar = RecipeSettings.OPERATIONAL | {"images": {"download_timeout"}}
    PRESETS: ClassVar[dict[str, dict[str, Any]]] = {
        "english": {
            "language": {"code": "en", "min_score": 0.65},
            "repetition": {
                "max_duplicate_lines": 0.3,
                "max_top_2gram": 0.2,
                "max_top_3gram": 0.18,
                "max_top_4gram": 0.16,
                "max_duplicate_5grams": 0.15,
                "max_duplicate_6grams": 0.14,
                "max_duplicate_7grams": 0.13,
                "max_duplicate_8grams": 0.12,
                "max_duplicate_9grams": 0.11,
                "max_duplicate_10grams": 0.1,
            },
            "quality": {
                "min_mean_word_length": 3,
                "max_mean_word_length": 10,
                "min_alphabetic_share": 0.8,
                "stop_words": ENGLISH_STOP_WORDS.split(),
            },
            "sentences": {"min_sentences": 5},
            "lines": {
                "min_stopped_lines": 0.12,
                "short_line_chars": 30,
                "max_repeated_chars": 0.01,
                "max_line_breaks": 0.3,
            },
        }
    }

    preset: Literal["korean", "english"] = Field(
        "korean", description="korean or english: the defaults for whatever you do not set yourself."
    )
    columns: ColumnSettings = ColumnSettings()
    language: LanguageSettings = LanguageSettings()
    blocklist: BlocklistSettings = BlocklistSettings()
    repetition: RepetitionSettings = RepetitionSettings()
    quality: QualitySettings = QualitySettings()
    sentences: SentenceSettings = SentenceSettings()
    lines: LineSettings = LineSettings()
    images: InterleavedImageSettings = InterleavedImageSettings()
    dedup: DedupSettings = DedupSettings()
    pii: PiiSettings = PiiSettings()
