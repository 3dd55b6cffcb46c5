"""The recipe's stages and thresholds, in the order in which they are applied."""

from jori.schemas.pdf import DocumentSettings, PdfSettings
from jori.tasks.engine.rules import Rule

_DOCUMENT_STAGES = {
    "read": "documents",
    "pii": "documents",
    "pages": "pages",
    "markdown": "documents",
    "exclude": "documents",
    "dedup": "documents",
}


def all_stages(settings: DocumentSettings) -> dict[str, str]:
    """With what each counts."""
    if isinstance(settings, PdfSettings):
        return _DOCUMENT_STAGES | {"edu": "chunks", "questions": "chunks"}
    return _DOCUMENT_STAGES | {"questions": "items", "review": "items"}


def all_rules(settings: DocumentSettings) -> list[Rule]:
    rules = [Rule("markdown.max_unread_share", "unread_share", "unread_pages", settings.markdown.max_unread_share)]
    if isinstance(settings, PdfSettings):
        rules.append(Rule("edu.min_score", "edu_score", "low_score", settings.edu.min_score))
    return [*rules, Rule("questions.min_confidence", "confidence", "low_confidence", settings.questions.min_confidence)]
