"""Conversations as the rows that verl trains on, and the commands that train on them."""

from collections.abc import Iterator
from functools import partial

import pyarrow as pa

from jori.infra.escaping import escaped_for_trainer
from jori.schemas.conversations import CONVERSATIONS, IMAGE_MARK, MESSAGE
from jori.tasks.export.folder import DATA, REWARD_MODULE
from jori.tasks.export.table import Method, Row
from jori.tasks.export.trainers import checked, plain_messages, refuse_fields, whole_turns

_ESCAPE = partial(escaped_for_trainer, marks=(IMAGE_MARK, "<video>", "<audio>"))
_PROMPTS = pa.schema(
    {
        "data_source": pa.string(),
        "prompt": pa.list_(MESSAGE),
        "images": pa.list_(pa.string()),
        "ability": pa.string(),
        "reward_model": pa.struct({"style": pa.string(), "ground_truth": pa.string()}),
        "extra_info": pa.struct({"split": pa.string(), "index": pa.string(), "options": pa.list_(pa.string())}),
    }
)
VERL_SCHEMAS = {"sft": CONVERSATIONS, "grpo": _PROMPTS}

# It takes a list of files, and no pattern.
_FILES = f'FILES="[$(ls {DATA}/*.parquet | paste -sd, -)]"\n'
VERL_USAGES = {
    "sft": _FILES + "torchrun --standalone --nproc_per_node gpu -m verl.trainer.sft_trainer \\\n"
    '    data.train_files="$FILES" data.max_length=8192 model.path=MODEL trainer.default_local_dir=../trained',
    "grpo": _FILES + "python -m verl.trainer.main_ppo algorithm.adv_estimator=grpo \\\n"
    '    data.train_files="$FILES" data.val_files="$FILES" trainer.val_before_train=False \\\n'
    "    data.max_prompt_length=4096 data.max_response_length=4096 \\\n"
    f'    custom_reward_function.path="$PWD/{REWARD_MODULE}.py" trainer.default_local_dir=../trained \\\n'
    "    actor_rollout_ref.model.path=MODEL actor_rollout_ref.rollout.name=vllm actor_rollout_ref.rollout.n=8",
}


def verl_rows(method: Method, row: Row) -> Iterator[Row]:
    row, conversation = checked(method, row, _ESCAPE)
    refuse_fields(conversation, "tools", "tool_calls", "objects", "weight")
    row["messages"] = plain_messages(whole_turns(conversation.messages))
    if method == "sft":
        yield {name: row[name] for name in CONVERSATIONS.names}
        return
    yield {
        "data_source": "jori",
        "prompt": row["messages"],
        "images": row["images"],
        "ability": "visual reasoning",
        "reward_model": {"style": "rule", "ground_truth": row["answer"]},
        "extra_info": {"split": "train", "index": row["id"], "options": row["options"]},
    }
