"""What jori itself says in a conversation. A refusal claims nothing about an image but that it does not serve."""

from random import Random

from jori.schemas.conversations import IMAGE_MARK
from jori.tasks.data.questions.references import ordinal
from jori.tasks.data.text.prompt_language import language_of

# None of them says "above", since they may stand anywhere in a list.
NONE_PHRASES = {
    "en": ("None of the choices provided", "None of these", "None of the other options", "None of these options"),
    "ko": ("정답 없음", "보기 중 정답 없음", "보기에 정답이 없음", "선택지 중 정답 없음"),
}
_REFUSALS = {
    ("no_option", "en"): (
        "None of the options is correct.",
        "The correct answer is not among the options.",
        "None of the choices provided is right, so I can't pick one.",
        "I can't choose any of these: the right answer isn't listed.",
    ),
    ("no_option", "ko"): (
        "보기 중에 정답이 없습니다.",
        "주어진 선택지에는 정답이 없습니다.",
        "맞는 보기가 없어서 하나를 고를 수 없습니다.",
        "제시된 보기 가운데 올바른 답은 없습니다.",
    ),
    ("replaced", "en"): (
        "I can't answer this, because {name} doesn't show what the question asks about.",
        "What you're asking about isn't in {name}, so I can't answer from it.",
        "{name} doesn't seem to match the question. Could you check that it is the one you meant to send?",
        "I don't see what you describe in {name}, so any answer would be a guess.",
        "This can't be answered as it stands: {name} shows something other than what the question refers to.",
        "{name} appears unrelated to the question. If you send the right one, I can answer.",
    ),
    ("replaced", "ko"): (
        "{name}에는 질문하신 내용이 보이지 않아 답변드릴 수 없습니다.",
        "{name}에서 말씀하신 대상을 찾을 수 없습니다. 맞는 이미지인지 확인해 주세요.",
        "{name}의 내용이 질문과 맞지 않아 답할 수 없습니다.",
        "질문하신 대상이 {name}에 없어서 판단하기 어렵습니다.",
        "{name}에는 질문과 관련 없는 내용이 담겨 있습니다. 알맞은 이미지를 보내 주시면 답변드리겠습니다.",
    ),
    ("missing", "en"): (
        "I can't answer this, because {name} is missing: I received only {count}.",
        "I see only {count}, and the question needs {name}. Could you send it?",
        "{name} wasn't provided, so I can't answer. If you add it, I'll take a look.",
        "The question depends on {name}, but you sent only {count}.",
        "Without {name} I could only guess. Please attach it.",
        "It looks like {name} didn't come through, so this can't be answered yet.",
    ),
    ("missing", "ko"): (
        "이미지를 {count}만 받았습니다. {name} 없이는 답변드릴 수 없습니다.",
        "{name}까지 있어야 답할 수 있는데, 지금은 {count}만 보입니다.",
        "{name} 없이는 판단할 수 없습니다. 빠진 이미지를 보내 주시겠어요?",
        "질문에 답하려면 {name}도 필요합니다. 첨부된 이미지는 {count}뿐입니다.",
        "{name}의 첨부가 빠진 것 같습니다. 함께 보내 주시면 답변드리겠습니다.",
    ),
    # For a question that does not name the image.
    ("lacking", "en"): (
        "I can't answer this: an image that the question needs seems to be missing.",
        "The question needs more than the {count} that I received. Could you check for a missing one?",
        "Something that the question asks about isn't in the {count} you sent, so I can't answer.",
    ),
    ("lacking", "ko"): (
        "질문에 필요한 이미지가 빠진 것 같아 답변드릴 수 없습니다.",
        "받은 이미지 {count}만으로는 답할 수 없습니다. 빠진 이미지가 없는지 확인해 주세요.",
        "보내 주신 이미지 {count}에는 답하는 데 필요한 내용이 없습니다.",
    ),
}


def language_of_question(question: str) -> str:
    """One of ko, en and other."""
    return language_of(question.replace(IMAGE_MARK, " "))


def numbered_image(number: int | str, language: str) -> str:
    return f"이미지 {number}" if language == "ko" else f"image {number}"


def image_name(number: int, written: str, language: str) -> str:
    """In the manner of the question, which has `written` for its number."""
    if written.isdigit() or (len(written) == 1 and written.isupper()):
        return numbered_image(number if written.isdigit() else chr(ord("A") + number - 1), language)
    return f"{ordinal(number, language)} 이미지" if language == "ko" else f"the {ordinal(number, language)} image"


def only_image(language: str) -> str:
    return "이미지" if language == "ko" else "the image"


def refusal(kind: str, language: str, rng: Random, name: str = "", images: int = 0) -> str:
    count = f"{images}장" if language == "ko" else "one image" if images == 1 else f"{images} images"
    text = rng.choice(_REFUSALS[kind, language]).format(name=name, count=count)
    return text[0].upper() + text[1:]
