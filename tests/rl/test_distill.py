"""Distillation, against TRL's divergence on the models' own full logits."""

import peft
import pytest
import torch
from trl.experimental.gkd import GKDTrainer

from raytune_llm.errors import UserError
from raytune_llm.models.head import OutputHead
from tests.support import tiny
from tests.support.online import Scripted, column, read_completions, with_services

ONE_STEP = {"max_steps": 1, "global_batch_size": 11, "disable_shuffling": True}


def logits_of(model, rows):
    parts = (model(torch.tensor([p + ids])).logits[0, len(p) - 1 : -1] for p, ids in rows)
    return torch.cat(list(parts))


def divergence(student, teacher, beta=0.5, top_k=None):
    if top_k:
        teacher, ids = teacher.topk(top_k)
        student = student.gather(1, ids)
    return GKDTrainer.generalized_jsd_loss(student, teacher.detach(), beta=beta, temperature=0.9)


def given_rows(check, dataset):
    groups = check(dataset)["groups"]
    return [(group["prompt"], group["completions"][0]["ids"]) for group in groups]


@pytest.mark.parametrize("tuning", ["full", "freeze"])  # with a trained head, and a frozen one
@pytest.mark.parametrize(
    "keys",
    [{"beta": 0}, {"beta": 1, "lmbda": 1}, {"beta": 0.3, "sft_alpha": 0.5}, {"gkd_logits_topk": 7}],
    ids=str,
)
def test_the_loss_and_its_gradient_are_trls(train, check, stage_keys, keys, tuning):
    policy, keys = Scripted(), {"lmbda": 0, "finetuning_type": tuning} | keys
    folder = train("gkd", adjust=with_services(policy=policy), **keys | ONE_STEP)

    rows = policy.asked if keys["lmbda"] else given_rows(check, stage_keys["gkd"]["dataset"])
    model = tiny.make_model()
    student, teacher = logits_of(model, rows), logits_of(tiny.make_model(hidden_size=48), rows)
    loss = divergence(student, teacher, keys.get("beta", 0.5), keys.get("gkd_logits_topk"))
    targets = torch.tensor([id for _, ids in rows for id in ids])
    loss = loss + keys.get("sft_alpha", 0) * torch.nn.functional.cross_entropy(student, targets)
    trained = (model if tuning == "full" else model.model.layers).parameters()
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, trained))
    assert column(folder, "loss") == pytest.approx([loss.item()], abs=1e-5)
    assert column(folder, "grad_norm") == pytest.approx([norm.item()], rel=1e-5)


def test_full_logits_never_exist(train, monkeypatch):
    seen, logits = [], OutputHead.logits
    monkeypatch.setattr("raytune_llm.models.student.logit_rows", lambda *_: 0)
    monkeypatch.setattr("raytune_llm.models.head.logit_rows", lambda *_: 64)
    monkeypatch.setattr(
        OutputHead, "logits", lambda self, x: seen.append(len(x)) or logits(self, x)
    )
    train("gkd", lmbda=0, **ONE_STEP)
    assert max(seen) == 64 and sum(seen) > 600


@pytest.mark.parametrize("teacher", ["the student", "its start"])
def test_self_distillation_shows_the_teacher_its_own_prompt(
    train, template, model_folder, tmp_path, teacher
):
    rows = [{"prompt": f"q{n}", "teacher_prompt": f"a hint to {n}"} for n in range(11)]
    policy, dataset = Scripted(), tiny.write_rows(tmp_path / "hinted.jsonl", rows)
    keys = {"teacher_model": None if teacher == "the student" else model_folder, "lmbda": 1}
    seen = []

    def adjust(context):
        seen.append(context.services.teacher)
        return with_services(policy=policy)(context)

    folder = train("gkd", adjust=adjust, dataset=dataset, **keys | ONE_STEP | {"max_steps": 2})
    first = train(
        "gkd", "first", adjust=with_services(policy=Scripted()), dataset=dataset, **keys | ONE_STEP
    )
    stepped = peft.PeftModel.from_pretrained(tiny.make_model(), first)
    hints = [
        template.prompt_ids([{"role": "user", "content": row["teacher_prompt"]}]) for row in rows
    ]
    asked = policy.asked[11:]
    hinted = [(hint, ids) for hint, (_, ids) in zip(hints, asked, strict=True)]
    theirs = logits_of(stepped if teacher == "the student" else tiny.make_model(), hinted)
    expected = divergence(logits_of(stepped, asked), theirs).item()
    assert column(folder, "loss")[1] == pytest.approx(expected, abs=1e-5)
    assert seen == [None]  # no second model


def test_lmbda_chooses_each_steps_completions_and_the_held_out_divergence_falls(train):
    keys = {"max_steps": 16, "val_size": 3, "eval_on_start": True, "eval_steps": 16}
    folder = train("gkd", finetuning_type="full", sft_alpha=0.01, **keys)
    steps = tiny.read_log(folder)[1:]
    assert 3 < sum(step["on_policy"] for step in steps) < 13
    assert all(("nll_loss" in step) != ("sampler_gap" in step) for step in steps)
    assert max(column(folder, "sampler_gap")) < 1e-4
    before, after = column(folder, "eval_divergence")
    assert after < 0.8 * before


def test_seq_kd_trains_on_what_the_teacher_writes(train, template, tmp_path):
    dataset = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"q{n}"} for n in range(11)])
    keys = {"seq_kd": True, "lmbda": 0, "top_k": 1, "log_completions": True}
    folder = train("gkd", dataset=dataset, **keys | ONE_STEP)
    (logged,), teacher = read_completions(folder), tiny.make_model(hidden_size=48)
    prompts = list(map(template.prompt_ids, logged["prompt"]))
    rows = [(p, tiny.greedy(teacher, p, 12, eos_token_id=list(template.stop_ids))) for p in prompts]
    assert logged["completion"] == [template.decode(ids) for _, ids in rows]
    expected = divergence(logits_of(tiny.make_model(), rows), logits_of(teacher, rows))
    assert column(folder, "loss") == pytest.approx([expected.item()], abs=1e-5)


def test_a_vocabulary_that_is_only_padded_differently_is_compared_on_the_shared_ids(
    train, check, stage_keys, tmp_path
):
    teacher = tiny.make_model(vocab_size=300)
    folder = train(
        "gkd", teacher_model=tiny.save_model(tmp_path / "t", teacher), lmbda=0, **ONE_STEP
    )
    rows = given_rows(check, stage_keys["gkd"]["dataset"])
    expected = divergence(
        logits_of(tiny.make_model(), rows), logits_of(teacher, rows)[:, : tiny.VOCABULARY]
    )
    assert column(folder, "loss") == pytest.approx([expected.item()], abs=1e-5)


def test_what_cannot_be_learned_from_is_refused_before_weights_load(check, stage_keys, tmp_path):
    other = tiny.make_tokenizer()
    other.backend_tokenizer.model = type(other.backend_tokenizer.model)({"a": 7}, [])
    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", [{"prompt": "q"}])
    for keys, message in [
        ({"teacher_model": tiny.save_model(tmp_path / "t", None, other)}, "another vocabulary"),
        ({"teacher_model": None}, "learns nothing from itself"),
        ({"dataset": prompts}, "set `lmbda: 1`"),
    ]:
        with pytest.raises(UserError, match=message):
            check(**stage_keys["gkd"] | keys)
