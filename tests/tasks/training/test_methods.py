"""DPO and GRPO against TRL, the sampler against transformers, and whole runs of both."""

import numpy as np
import pytest
import torch
import transformers
from datasets import Dataset
from PIL import Image

from jori.schemas.train import TrainSettings
from jori.tasks.training.data.encoder import Encoder
from jori.tasks.training.data.lanes import Packer
from jori.tasks.training.job import Job, ModelFiles
from jori.tasks.training.learner import Learner
from jori.tasks.training.mesh import join_mesh
from jori.tasks.training.methods.dpo import prefer
from jori.tasks.training.methods.grpo import Rollout, advantages, reinforce
from jori.tasks.training.methods.sampling import LocalSampler, Request
from jori.tasks.training.models import load_weights
from jori.tasks.training.step import load, sample_log_probs
from tests.helpers import write_jsonl
from tests.tasks.training.data_inputs import encoder_of, model_folder, picture, plan_of
from tests.tasks.training.test_exactness import _on_loopback, assert_same  # noqa: F401
from tests.tiny_models import FAMILIES

QUESTIONS = ["What is in the image?", "Which page is it? Say so.", "Is it red?"]


class InTurn:
    map = staticmethod(map)


def moved(family="idefics3"):
    """As after some training, so that it differs from the reference."""
    model = load_weights(ModelFiles(name=model_folder(family)))
    torch.manual_seed(1)
    for weight in model.parameters():
        weight.data = weight.data + 0.05 * torch.randn_like(weight)
    return model


def learner_of(model, frozen=False, **settings):
    settings = TrainSettings(**settings)
    return Learner(model, settings, join_mesh(settings.parallel, 1), frozen)


def loading(learner, family="idefics3"):
    return lambda pack: load(learner, encoder_of(family).pixels, InTurn, pack)


def result_of(loss, model):
    return {"loss": float(loss), "gradients": {name: weight.grad for name, weight in model.named_parameters()}}


def in_parts(role, text, image=False):
    return [{"role": role, "content": [{"type": "image"}] * image + [{"type": "text", "text": text}]}]


def rows_and_samples(folder, method, columns, family="idefics3", **settings):
    rows = [
        {"prompt": in_parts("user", question, True), "images": [picture(folder / f"{number}.png", 30 + number, 30)]}
        | columns(number)
        for number, question in enumerate(QUESTIONS)
    ]
    plan = plan_of(write_jsonl(folder / "rows.jsonl", rows), method=method, max_length=2048, **settings)
    samples = Packer(plan, 0, 0, encoder_of(family)).next_samples(len(rows) * (1 + (method == "dpo")))[0]
    rows = [row | {"images": [Image.open(row["images"][0])]} for row in rows]
    return rows, sorted(samples, key=lambda sample: sample.id), plan


def trl_trainer(kind, folder, rows, config, **others):
    import trl

    config |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": []}
    return getattr(trl, f"{kind}Trainer")(
        moved(),
        args=getattr(trl, f"{kind}Config")(str(folder / "trl"), **config),
        train_dataset=Dataset.from_list(rows),
        processing_class=transformers.AutoProcessor.from_pretrained(model_folder("idefics3")),
        **others,
    )


@pytest.mark.parametrize("sft_weight", [0, 0.5])
def test_dpo_has_the_loss_and_gradients_of_trl(tmp_path, sft_weight):
    def replies(number):
        return {"chosen": in_parts("assistant", "It is red. " * number + "A"), "rejected": in_parts("assistant", "No")}

    rows, pack, _ = rows_and_samples(tmp_path, "dpo", replies)
    kinds = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, sft_weight]} if sft_weight else {}
    reference = load_weights(ModelFiles(name=model_folder("idefics3")))
    trainer = trl_trainer("DPO", tmp_path, rows, {"beta": 0.3, "max_length": None, **kinds}, ref_model=reference)
    batch = trainer.data_collator([trainer.train_dataset[number] for number in range(len(rows))])
    # TRL counts the space before a reply and the line break after its end as the reply's; jori learns from the reply.
    for place, sample in zip([0, 3, 1, 4, 2, 5], pack, strict=True):
        assert batch["input_ids"][place, : len(sample.tokens)].tolist() == sample.tokens.tolist()
        batch["completion_mask"][place, : len(sample.tokens)] = torch.from_numpy(sample.learned)
    (expected := trainer.compute_loss(trainer.model.train(), batch)).backward()

    frozen = learner_of(load_weights(ModelFiles(name=model_folder("idefics3"))), True)
    packs = [pack[:2], pack[2:]]
    references = [sample_log_probs(frozen, loading(frozen)(one)).numpy() for one in packs]
    learner = learner_of(moved(), dpo={"beta": 0.3, "sft_weight": sft_weight})
    measured, figures = prefer(learner, list(map(loading(learner), packs)), references)
    assert_same(result_of(measured.loss_sum / 3, learner.model), result_of(expected.detach(), trainer.model), 1e-4)
    assert figures["margin"] == pytest.approx(trainer._metrics["train"]["rewards/margins"][0], abs=1e-4)
    assert abs(figures["margin"]) > 0.01


@pytest.mark.parametrize(("average", "loss_type", "beta"), [("token", "dapo", 0), ("sample", "grpo", 0.5)])
def test_grpo_has_the_loss_and_gradients_of_trl(tmp_path, monkeypatch, average, loss_type, beta):
    rows, prompts, _ = rows_and_samples(tmp_path, "grpo", lambda number: {"answer": "red"})
    encoder, rewards = encoder_of(), [1.1, 0.1, 0, 1.1] + [0.1] * 4 + [0, 0, 1, 0]
    said = [
        [*range(40 + number, 42 + number + number % 5), encoder.chat_tokenizer.end_of_answer] for number in range(12)
    ]
    config = {"num_generations": 4, "per_device_train_batch_size": 12, "loss_type": loss_type, "beta": beta}
    trainer = trl_trainer("GRPO", tmp_path, rows, config | {"temperature": 0.7}, reward_funcs=lambda **_: rewards)
    monkeypatch.setattr(trainer, "_generate_single_turn", lambda *_, **__: (said, None, None))
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    batch = trainer._generate_and_score_completions([row for row in rows for _ in range(4)])
    (expected := trainer.compute_loss(trainer.model, batch)).backward()

    gains = [one for first in (0, 4, 8) for one in advantages(rewards[first : first + 4])]
    assert gains == pytest.approx(batch["advantages"].tolist(), abs=1e-5)
    rollouts = []
    for number, (tokens, gain) in enumerate(zip(said, gains, strict=True)):
        prompt = prompts[number // 4]
        whole = np.concatenate([prompt.tokens, tokens])
        rollouts.append(
            Rollout(encoder.sample("", whole, np.arange(len(whole)) >= len(prompt.tokens), prompt.images), gain)
        )
    learner = learner_of(moved(), grpo={"average": average, "beta": beta, "temperature": 0.7})
    reference = learner_of(load_weights(ModelFiles(name=model_folder("idefics3"))), True) if beta else None
    loss, _, _ = reinforce(learner, reference, loading(learner), rollouts, 300)
    assert_same(result_of(loss, learner.model), result_of(expected.detach(), trainer.model), 1e-4)
    assert abs(loss) > 1e-3


def sampler_of(folder, family, **grpo):
    _, prompts, plan = rows_and_samples(folder, "grpo", lambda number: {"answer": "red"}, family)
    learner, model = learner_of(moved(family), grpo=grpo), ModelFiles(name=model_folder(family))
    job = Job(output="", version="", settings=learner.settings, model=model, plan=plan)
    sampler = LocalSampler(job, learner, Encoder(model, learner.settings))
    sampler.update()
    return sampler, learner, [Request(prompt, (number,)) for number, prompt in enumerate(prompts)]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_sampler_draws_from_the_probabilities_that_training_works_out(tmp_path, family):
    sampler, learner, asked = sampler_of(tmp_path, family, max_tokens=12)
    sampler._ends = set(range(40))  # so that replies end at different times
    groups, encoder = sampler.sample(asked, 4, 0.3), encoder_of(family)
    assert len({len(reply.tokens) for group in groups for reply in group}) > 3
    for (prompt, seed), group in zip(asked, groups, strict=True):
        for number, reply in enumerate(group):
            whole = np.concatenate([prompt.tokens, reply.tokens])
            sample = encoder.sample("", whole, np.arange(len(whole)) >= len(prompt.tokens), prompt.images)
            last = []
            hook = learner.family.text.norm.register_forward_hook(lambda _, __, output, last=last: last.append(output))
            sample_log_probs(learner, loading(learner, family)([sample]))
            hook.remove()
            shares = (learner.model.lm_head(last[0]) / 0.3).softmax(-1).cumsum(-1).detach().numpy()
            dice = np.random.default_rng([number, *seed]).random(len(shares))
            assert reply.tokens.tolist() == [np.searchsorted(*one) for one in zip(shares, dice, strict=True)]
            assert reply.ended == (len(reply.tokens) > 0 and reply.tokens[-1] < 40)
