"""Jedi: tool calls, and boxes as a corner and a size, in pixels of the resized screenshot.

The description of its tool states that size. Other sets in this layout state another, such as Qwen3-VL's 1000x1000.
"""

import re
from functools import partial

from jori.tasks.data.coordinates.evidence import STATED_SIZE
from jori.tasks.data.readers.jsonl import parse_json
from jori.tasks.recipes.gui.layouts.actions import MOST_CALLS, bad_action, make_call, with_whole_drags
from jori.tasks.recipes.gui.layouts.prose import prose_question
from jori.tasks.recipes.gui.layouts.questions import Call, Layout, Question
from jori.tasks.recipes.gui.layouts.turns import Exchange, action_question, each_exchange, says, step_in, tagged

_TOOL_CALL = "<tool_call>"
_GIVING_UP = Call("terminate", (), ('"failure"',))


def _question(exchange: Exchange) -> list[Question]:
    reply = "\n".join(exchange.replies)
    space = STATED_SIZE if exchange.resolution else "resized"
    if not (texts := tagged(reply, "tool_call")):
        return prose_question(space, exchange)
    if len(texts) > MOST_CALLS:
        raise bad_action(f"has over {MOST_CALLS} calls")
    step = step_in(reply.partition(_TOOL_CALL)[0])
    question = action_question(exchange, step, with_whole_drags([_call(text) for text in texts]), space)
    if step or question.unchecked or len(question.calls) > 1:
        return [question]
    # Outside an episode, these say that the screen does not have what was asked for.
    call = _GIVING_UP if question.places == [(-1, -1)] else question.calls[0]
    refuses = call.name == "wait" or call[:3] == _GIVING_UP[:3]
    return [question._replace(calls=[call], unchecked="refusal") if refuses else question]


def _call(text: str) -> Call:
    match parse_json(text.encode()):
        case {"name": str(tool), "arguments": {"action": str(action), **rest}}:
            return make_call(tool, action, (), {str(key): value for key, value in rest.items()})
    raise bad_action("is not a tool call in JSON")


JEDI = Layout(partial(says, pattern=re.compile(_TOOL_CALL)), partial(each_exchange, _question), "xywh")
