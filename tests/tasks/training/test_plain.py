"""The plain path, against each model's own processor and forward pass."""

import itertools
import random
import shutil

import numpy as np
import pytest
import torch
import transformers

from jori.infra import versions
from jori.infra.errors import UserError
from jori.infra.models.loading import processor_class
from jori.schemas.train import TrainSettings
from jori.tasks.data.conversations.conversation import Conversation, Message
from jori.tasks.training.data.encoder import Encoder
from jori.tasks.training.data.images import ImageInfo
from jori.tasks.training.data.lanes import Packer
from jori.tasks.training.held_out_loss import HeldOutLoss
from jori.tasks.training.job import Job, ModelFiles
from jori.tasks.training.mesh import join_mesh
from jori.tasks.training.methods.sampling import Request, make_sampler
from jori.tasks.training.models import load_weights, resolve_model
from jori.tasks.training.packs import Unfit
from jori.tasks.training.plain import by_length, make_learner
from tests.helpers import read_table
from tests.infra import test_embedded
from tests.plain_models import (
    BROKEN,
    PACKS,
    PLAIN_CASES,
    learn_plainly,
    noise,
    plain_encoder,
    plain_model,
    sample_of,
    sizes_in,
)
from tests.tasks.training.data_inputs import chat, document, model_folder, picture, plan_of, write_output
from tests.tasks.training.test_checkpoints import stopped, trained
from tests.tasks.training.test_exactness import _on_loopback, assert_same  # noqa: F401
from tests.tasks.training.test_method_runs import source  # noqa: F401
from tests.train_runs import losses, train_here


def stock_processor(folder):
    return processor_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder)


def stock_inputs(processor, turns, end=""):
    messages = [
        {
            "role": ("user", "assistant")[number % 2],
            "content": [
                {"type": "text", "text": part + end * (number % 2)}
                if isinstance(part, str)
                else {"type": "image", "image": noise(*part)}
                for part in turn
            ],
        }
        for number, turn in enumerate(turns)
    ]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template(messages, add_generation_prompt=len(turns) % 2 == 1, **options)


def by_transformers(family, model):
    processor, weighted, total = stock_processor(plain_model(family)), 0, 0
    for turns in (turns for turns in itertools.chain(*PACKS) if BROKEN not in sizes_in(turns)):
        sample = sample_of(plain_encoder(family), turns)
        inputs = stock_inputs(processor, turns, "</s>" * (family == "llava_onevision"))
        assert sample.tokens.tolist() == inputs["input_ids"][0].tolist()
        labels, weight = (
            inputs["input_ids"].masked_fill(~torch.from_numpy(sample.learned), -100),
            sample.learned.sum() ** 0.5,
        )
        loss = torch.nn.functional.cross_entropy(model(**inputs).logits[0, :-1], labels[0, 1:])
        weighted, total = weighted + weight * loss, total + weight
    (weighted / total).backward()
    return weighted.item() / total, {name: weight.grad for name, weight in model.named_parameters()}


def weights_of(family):
    return load_weights(ModelFiles(name=plain_model(family)))


@pytest.mark.parametrize("case", ["internvl", "gemma3", "projector"])
def test_packs_match_transformers_sample_by_sample(case):
    family = PLAIN_CASES[case][0]
    (loss, gradients), result = by_transformers(family, weights_of(family)), learn_plainly(case)
    if case == "projector":
        gradients = {name: one for name, one in gradients.items() if "projector" in name or "newline" in name}
    assert_same(result, {"loss": loss, "gradients": gradients})
    assert result["unreadable"] == 1


def test_a_model_that_caps_its_logits_keeps_the_cap():
    models = [weights_of("gemma3"), weights_of("gemma3")]
    for model in models:
        model.register_forward_hook(lambda _, __, output: type(output)(logits=2 * (output.logits / 2).tanh()))
    loss, gradients = by_transformers("gemma3", models[0])
    assert_same(learn_plainly("gemma3", model=models[1]), {"loss": loss, "gradients": gradients})


@pytest.mark.parametrize(
    ("family", "learned"),
    [
        ("internvl", "It is red. <|im_end|>A square<|im_end|>"),
        ("gemma3", "It is red.<|im_end|>A square<|im_end|>"),
        ("llava_onevision", "It is red. </s>A square</s>"),
    ],
)
def test_only_the_answers_and_their_ends_are_learned(family, learned):
    encoder = plain_encoder(family)
    sample = sample_of(encoder, PACKS[0][0])
    assert encoder.tokenizer.decode(sample.tokens[sample.learned]) == learned
    spelling = sample_of(encoder, [[" ".join(encoder.chat_tokenizer.special)], ["A"]])
    assert encoder.vision.image_token not in spelling.tokens


def test_a_conversation_that_the_template_refuses_is_unfit():
    messages = [Message("system", ["Be brief."]), Message("user", ["What?"]), Message("assistant", ["Red."])]
    with pytest.raises(Unfit, match="No system turn"):
        plain_encoder("gemma3").conversation("", Conversation(messages, []), [])


def test_every_piece_of_a_document_has_the_first_token(tmp_path):
    image = (picture(tmp_path / "a.png"), 40, 30)
    output = write_output(tmp_path / "docs", "interleaved", [document("a", "The page. " * 9, image, "It is red. " * 9)])
    pieces = Packer(plan_of(output, max_length=32), 0, 0, plain_encoder("gemma3")).next_samples(3)[0]
    assert max(len(piece.tokens) for piece in pieces) == 32
    assert all(piece.tokens[0] == 1 and not piece.learned[0] for piece in pieces)


def test_max_pixels_shrinks_an_image_before_the_processor():
    encoder = Encoder(ModelFiles(name=plain_model("internvl")), TrainSettings(images={"max_pixels": 800}))
    assert encoder.vision.use(ImageInfo("", 400, 200)).grid == (20, 40)


def test_batches_hold_every_sample_once_with_little_padding():
    rng = random.Random(0)
    for _ in range(200):
        lengths = [int(2 ** rng.uniform(1, 12)) for _ in range(rng.randint(1, 40))]
        groups = by_length(lengths)
        assert sorted(itertools.chain(*groups)) == list(range(len(lengths)))
        assert sum(len(group) * max(lengths[number] for number in group) for group in groups) <= sum(lengths) / 0.7


def test_the_sampler_draws_from_the_models_own_probabilities(tmp_path, source):  # noqa: F811
    encoder, model = plain_encoder("gemma3"), weights_of("gemma3")
    settings, plan = (
        TrainSettings(grpo={"max_tokens": 10, "at_once": 3}),
        plan_of(source, method="grpo", max_length=2048),
    )
    learner = make_learner(weights_of("gemma3"), encoder, settings, join_mesh(settings.parallel, 1))
    job = Job(output="", version="", settings=settings, model=ModelFiles(name=plain_model("gemma3")), plan=plan)
    sampler, turns = make_sampler(job, learner, encoder), [[(40, 30), "What?"]]
    sampler._ends, sampler._model.generation_config.repetition_penalty = set(range(25)), 5.0
    prompt = sample_of(encoder, turns)
    prompt = prompt._replace(images=(prompt.images[0]._replace(path=picture(tmp_path / "a.png")),))
    (replies,) = sampler.sample([Request(prompt, (7,))], 4, 0.8)
    assert len({len(reply.tokens) for reply in replies}) > 1
    for number, reply in enumerate(replies):
        inputs, said = stock_inputs(stock_processor(plain_model("gemma3")), turns), torch.from_numpy(reply.tokens)[None]
        for name, more in (("input_ids", said), ("attention_mask", said * 0 + 1), ("token_type_ids", said * 0)):
            inputs[name] = torch.cat([inputs[name], more], 1)
        shares = (model(**inputs).logits[0, len(prompt.tokens) - 1 : -1] / 0.8).softmax(-1).cumsum(-1).detach().numpy()
        dice = np.random.default_rng([number, 7]).random(len(shares))
        assert reply.tokens.tolist() == [np.searchsorted(*one) for one in zip(shares, dice, strict=True)]


def test_all_three_methods_run_resume_and_leave_a_model_that_loads(tmp_path, source):  # noqa: F811
    model = plain_model("internvl")
    own = ["stages=[{method: sft, steps: 2}, {method: dpo, steps: 1}, {method: grpo, steps: 1}]", "lora.rank=2"]
    own += ["grpo.problems=2", "grpo.samples=2", "grpo.max_tokens=2", "held_out.packs=1"]
    assert train_here(source, tmp_path / "whole", model, *own) == 0
    stopped(source, tmp_path / "out", model, *own, before="000000003/progress.json")
    assert train_here(source, tmp_path / "out", model, *own) == 0
    assert losses(tmp_path / "out") == losses(tmp_path / "whole")
    first, second, *_ = read_table(tmp_path / "out", "held_out")
    assert second["held_out_loss"] < first["held_out_loss"]

    folder = tmp_path / "out" / versions.current(str(tmp_path / "out")).training.model
    inputs = stock_inputs(stock_processor(folder), [["What is red?"], ["page"]])
    labels = inputs["input_ids"].masked_fill(
        ~torch.from_numpy(sample_of(plain_encoder("internvl"), [["What is red?"], ["page"]]).learned), -100
    )
    unseen = write_output(tmp_path / "unseen", "pdf", [chat("a", "What is red?", "page")])
    (row,) = HeldOutLoss(str(tmp_path / "out"), None).measure(unseen, 1, 0, 1)
    assert row["loss"] / row["tokens"] == pytest.approx(
        trained(tmp_path / "out")(**inputs, labels=labels).loss.item(), rel=1e-5
    )


def test_what_the_plain_path_cannot_do_is_refused_before_weights_load(tmp_path):
    with pytest.raises(UserError, match="gemma3 trains on the plain path, which has no sequence parallelism"):
        resolve_model(TrainSettings(model=plain_model("gemma3"), parallel={"sequence": 2}))
    folder = shutil.copytree(plain_model("gemma3"), tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{% for turn in messages %}{{ turn.content[-1].text }}</s>{% endfor %}")
    with pytest.raises(UserError, match="does not show each text and image"):
        Encoder(ModelFiles(name=str(folder)), TrainSettings())
    transformers.AutoConfig.for_model("pix2struct").save_pretrained(folder)
    with pytest.raises(UserError, match="pix2struct: it is not a decoder"):
        resolve_model(TrainSettings(model=str(folder)))


@pytest.mark.parametrize("family", ["internvl", "qwen3_5_moe"])
def test_the_embedded_model_answers_without_a_video_processor(family):
    model = test_embedded.load(plain_model(family) if family == "internvl" else model_folder(family))
    assert [status for status, _ in test_embedded.answer_all(model, test_embedded.mixed_requests(2))] == [200, 200]


def test_a_template_that_moves_only_a_lone_image_is_followed():
    """As Mistral's does."""
    encoder = Encoder(ModelFiles(name=plain_model("internvl")), TrainSettings())
    parts = "(turn.content[::-1] if turn.content | length == 2 and turn.content[0].type == 'text' else turn.content)"
    encoder.tokenizer.chat_template = encoder.tokenizer.chat_template.replace("turn.content", parts)
    processor = stock_processor(plain_model("internvl"))
    processor.chat_template = encoder.tokenizer.chat_template
    for turn in (["What?", (20, 20)], ["What is ", (20, 20), "this?"]):
        assert sample_of(encoder, [turn]).tokens.tolist() == stock_inputs(processor, [turn])["input_ids"][0].tolist()
