"""A scripted captioner, writer, solver and thinker, and the reasoning flow run in process."""

import random
import re

from jori.infra.runner import InProcess
from tests.helpers import photo, write_jsonl
from tests.pdf_runs import mark, run_flow

MODELS = ("eye", "pen", "student", "sage")
CAPTION = "A secret caption: a red cup stands left of a grey laptop on a wooden desk. " * 5
RIGHT = "the right one"
CLOSER = "I look closer at the desk, check each side in turn, and now I see it plainly. " * 2


def letters(call):
    """The right option's, and a wrong one's."""
    right = re.search(rf"\(([A-D])\) {RIGHT}", call.text)[1]
    return right, "ABCD"["ABCD".index(right) - 1]


def written(call, number=0):
    asked = f"What about thing {mark(call.text, str(call.body['seed']), str(number))}?"
    return {"question": asked, "answer": RIGHT, "wrong_options": ["a blue one", "a green one", "a small one"]}


def chain(call, number=0):
    steps = [{"number": number + step, "question": f"Which is thing {step}?", "answer": "that"} for step in (1, 2)]
    return written(call, number) | {"steps": steps}


def _rollout(call):
    choice = letters(call)[random.Random(call.body["seed"]).random() < 0.5]
    return f"<think>I look at place {call.body['seed']} and it seems to be {choice}</think>\n<answer>{choice}</answer>"


def continuation(choice, words=CLOSER):
    return f" {words}</think>\n\nSo: <answer>{choice}</answer>"


_USUAL = {
    "caption": lambda call: f"{CAPTION}{mark(*call.urls)}",
    "Questions": lambda call: {"questions": [written(call, number) for number in range(2)]},
    "Chains": lambda call: {"problems": [chain(call, number) for number in range(2)]},
    "Shortcut": lambda call: {"quickest_way": "Step by step.", "has_shortcut": False},
    "Names": lambda call: {"objects": ["Cup", "cup", "street sign.", ""]},
    "Leak": lambda call: {"quote": "", "leaks": False},
    "blind": lambda call: "Any would do. <answer>unknown</answer>",
    "check": lambda call: f"It follows. <answer>{letters(call)[0]}</answer>",
    "verify": lambda call: f"I see it. <answer>{letters(call)[0]}</answer>",
    "rollout": _rollout,
    "expansion": lambda call: continuation(letters(call)[0], f"{CLOSER}That is at place {call.body['seed']}."),
    "counting": lambda call: "en, eight",
    "Counted": lambda call: dict.fromkeys(("subgoals", "verification", "backtracking"), len(call.text) // 50),
}


def purpose(call):
    if call.model == "sage":
        return "counting" if "Count to ten" in call.text else "expansion"
    if "<answer>unknown" in call.text:
        return "verify" if call.urls else "blind"
    return call.schema or {"eye": "caption", "pen": "check", "student": "rollout"}[call.model]


def script(**own):
    """By purpose. Where one of these gives None, the usual reply is sent."""

    def answer(call):
        given = own[name](call) if (name := purpose(call)) in own else None
        return _USUAL[name](call) if given is None else given

    return answer


def servers(server):
    roles = zip(("captioner", "writer", "solver", "thinker"), MODELS, strict=True)
    return [f"models.default.url={server.url}", *(f"models.{role}.name={name}" for role, name in roles)]


class _Local:
    """Finds a cup in every image, and takes texts for alike if they have the same first four words."""

    def __init__(self, calls, name):
        self.calls, self.name = calls, name

    async def call(self, method, *arguments):
        self.calls.append(method)
        if method == "needs_labels":
            return "owl" in self.name
        if method == "detect":
            return [
                {"tag": "+".join(arguments[1]) or "cup", "box": [0.1, 0.1, 0.5, 0.5], "score": 0.9, "sure": True},
                {"tag": "blur", "box": [0, 0, 1, 1], "score": 0.2, "sure": False},
            ]
        if method == "similarities":
            openings = [text.split()[:4] for text in arguments[0]]
            return [[1.0 if one == other else 0.2 for other in openings] for one in openings]

    def close(self):
        pass


class WithScriptedLocalModels(InProcess):
    def __init__(self):
        super().__init__(2)
        self.calls = []

    def host(self, class_name, *arguments):
        return _Local(self.calls, str(arguments))


def write_photos(folder, count=1, size=(96, 64), **fields):
    (folder / "photos").mkdir(parents=True, exist_ok=True)
    objects = [{"tag": "cup", "box": [0.1, 0.2, 0.4, 0.7]}, {"tag": "laptop", "box": [0.5, 0.1, 0.9, 0.8]}]
    rows = []
    for number in range(count):
        (folder / f"photos/{number}.jpg").write_bytes(photo(*size, seed=number))
        row = {"id": f"p{number}", "image": f"photos/{number}.jpg", "caption": f"{CAPTION}{number}", "objects": objects}
        rows.append({name: value for name, value in (row | fields).items() if value is not None})
    return write_jsonl(folder / "rows.jsonl", rows)


def run_reasoning(source, output, server, *assignments, runner=None):
    return run_flow(
        "reasoning", source, output, *servers(server), *assignments, runner=runner or WithScriptedLocalModels()
    )
