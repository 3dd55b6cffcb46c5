import pytest

from jori.tasks.recipes.reasoning.leaks import leak_in


@pytest.mark.parametrize(
    ("text", "question", "leak"),
    [
        ("The texture is ornamental, and the state of the box of apples is poor.", "", None),
        ("The text says STOP.", "What is written on the sign?", None),
        ("The text says the cup is red.", "What colour is the cup?", "mentions_caption"),
        ("Which best describes the cup? As I mentioned, the question mentions a cup.", "", None),
        ("문제에서 언급된 컵은 한글에서 온 이름이다.", "", None),
        ("The user said it is red.", "", "mentions_caption"),
        ("I can’t see the image.", "", "mentions_caption"),
        ("The text indicates that it is red.", "What colour is the stop sign?", "mentions_caption"),
        ("제공된 정보에 따르면 빨갛다.", "", "mentions_caption"),
        ("It runs in x from 0.1 to 0.4.", "", "mentions_box"),
        ("As DESCRIBED, it is red.", "", "mentions_caption"),
        ("No dog is mentioned.", "", "mentions_caption"),
        ("Its bounding box is small.", "", "mentions_box"),
        ("It lies near (0.41, 0.2).", "", "mentions_box"),
        ("설명에 따르면 컵은 빨갛다.", "", "mentions_caption"),
        ("좌표를 보면 왼쪽이다.", "", "mentions_box"),
        ("That is the pose described in (C).", "", None),
        ("Option D mentions cones, but the description in B matches best.", "", None),
        ("It's stated that it shows a red hand.", "What does the signal show?", "mentions_caption"),
        ("The cat starts at 0.386.", "Where is the cat?", "mentions_box"),
        ("The price tag shows 0.99, and the bottle holds 0.75 l.", "Where is this?", None),
        ("So it is 0.25 after all.", "Which is it? (A) 0.25 (B) 0.5", None),
        ("The description mentions a sign.", "What is written on the sign?", "mentions_caption"),
        ("There is a label on the lid. It says 'sea salt'.", "What is in the jar?", None),
        ("The caption printed under the cat is a joke.", "", None),
        ("The sofa coordinates well with the rug.", "", None),
        ("But the image actually describes four arms.", "", "mentions_caption"),
        ("I'm supposed to answer as though I saw it.", "", "mentions_caption"),
        ("The ball is closest to person_2.", "", "mentions_box"),
        ("보기 B에서 언급된 자세가 맞다.", "", None),
        ("정확한 색은 명시되지 않았다.", "", "mentions_caption"),
        ("상자 안에 사과가 세 개 보인다.", "", None),
    ],
)
def test_leaks_are_found_by_whole_words(text, question, leak):
    assert leak_in(text, question) == leak
