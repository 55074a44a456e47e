"""`skip_faults`. On a GPU this causes about 85 faults."""

import gc
import multiprocessing
import pickle

import pytest

import relight

pytest.importorskip("transformers")
pytest.importorskip("lightning")

import lightning
import torch
import transformers
from trainers import (
    Module,
    hugging_face,
    hugging_face_digest,
    lightning_digest,
    lightning_trainer,
)
from training import ROWS, fault, loader, rows

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def losses(trainer):
    return [(it["step"], it["loss"]) for it in trainer.state.log_history if "loss" in it]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize(
    ("bad", "options", "skips"),
    [
        ([0, 4], {"max_steps": 5}, 2),
        ([1, 6], {"gradient_accumulation_steps": 2, "max_steps": 3}, 2),
        ([5], {"num_train_epochs": 2, "lr_scheduler_type": "constant"}, 2),
        ([2], {"max_steps": 6}, 1),
    ],
    ids=["first", "accumulated", "last-of-epochs", "one-more-epoch"],
)
def test_hugging_face_trains_as_without_the_bad_batches(tmp_path, caplog, bad, options, skips):
    expected = hugging_face(tmp_path, rows(5), **options)
    expected.train()
    trainer = hugging_face(tmp_path, rows(5, bad), **options)
    assert relight.transformers.skip_faults(trainer) is trainer
    assert trainer.train().metrics["skipped_batches"] == skips
    assert hugging_face_digest(trainer) == hugging_face_digest(expected)
    assert losses(trainer) == losses(expected)
    assert trainer.state.max_steps == trainer.state.global_step
    assert f"skipped batch {bad[0]} at step " in caplog.text and "not certain" not in caplog.text


def test_hugging_face_trains_on_a_stream(tmp_path):
    options = {"max_steps": 4, "dataloader_num_workers": 0}
    expected = hugging_face(tmp_path, Stream(rows(5)), **options)
    expected.train()
    trainer = hugging_face(tmp_path, Stream(rows(5, [2])), **options)
    relight.transformers.skip_faults(trainer).train()
    assert hugging_face_digest(trainer) == hugging_face_digest(expected)


def test_hugging_face_repeats_a_step_whose_update_faulted(tmp_path):
    class Passing(transformers.TrainerCallback):
        def on_optimizer_step(self, args, state, control, **_):
            if state.global_step in steps:
                steps.remove(state.global_step)
                fault()

    options, steps = {"max_steps": 3, "gradient_accumulation_steps": 2}, [0, 2]
    expected = hugging_face(tmp_path, rows(6), **options)
    expected.train()
    trainer = hugging_face(tmp_path, rows(6), [Passing()], **options)
    metrics = relight.transformers.skip_faults(trainer).train().metrics
    assert metrics["skipped_batches"] == 0 and not steps
    assert hugging_face_digest(trainer) == hugging_face_digest(expected)
    assert losses(trainer) == losses(expected)


def test_hugging_face_resumes_at_the_right_batch(tmp_path):
    def run(checkpoint):
        options = {"max_steps": 4, "gradient_accumulation_steps": 2, "save_steps": 1}
        trainer = hugging_face(tmp_path, rows(6, [1]), save_strategy="steps", **options)
        metrics = relight.transformers.skip_faults(trainer).train(checkpoint).metrics
        return hugging_face_digest(trainer), metrics["skipped_batches"]

    expected = run(None)
    assert expected[1] == 2
    for step in 1, 3:
        assert run(str(tmp_path / f"checkpoint-{step}")) == expected


@pytest.mark.parametrize("limit", ["max_skips", "max_in_a_row"])
def test_hugging_face_stops_a_broken_run(tmp_path, limit):
    trainer = hugging_face(tmp_path, rows(3, [1, 2]), max_steps=3)
    with pytest.raises(relight.Error, match=f"step 2 .* {limit}=1"):
        relight.transformers.skip_faults(trainer, **{limit: 1}).train()
    assert trainer.state.global_step == 1


def fit(trainer, bad=(), module=Module, **options):
    trainer.fit(module(), loader(5, bad), loader(1, seed=1), **options)
    return lightning_digest(trainer)


@pytest.mark.parametrize(
    ("bad", "options"),
    [([0, 4], {}), ([1, 6], {"accumulate_grad_batches": 2}), ([5], {"max_epochs": 2})],
    ids=["first", "accumulated", "last-of-epochs"],
)
def test_lightning_trains_as_without_the_bad_batches(caplog, bad, options):
    trainer = lightning_trainer(**options)
    assert relight.lightning.skip_faults(trainer) is trainer
    assert fit(trainer, bad) == fit(lightning_trainer(**options))
    assert trainer.callback_metrics["skipped_batches"] == 2
    assert f"skipped batch {bad[0]} at step " in caplog.text and "not certain" not in caplog.text


def test_lightning_undoes_a_manual_step_with_its_toggled_optimizer():
    class Manual(Module):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def configure_optimizers(self):
            parts = self.model.blocks, self.model.head
            return [torch.optim.Adam(it.parameters(), 0.01) for it in parts]

        def training_step(self, batch):
            for optimizer in self.optimizers():
                self.toggle_optimizer(optimizer)
                optimizer.zero_grad()
                self.manual_backward(self.model(**batch)["loss"])
                optimizer.step()
                self.untoggle_optimizer(optimizer)

    trainer = relight.lightning.skip_faults(lightning_trainer())
    assert fit(trainer, [2], Manual) == fit(lightning_trainer(), [], Manual)


def test_lightning_resumes_with_its_count(tmp_path):
    class Seed(lightning.Callback):
        """Lightning keeps no random state in a checkpoint."""

        def on_train_epoch_start(self, trainer, module):
            torch.manual_seed(trainer.current_epoch)

    def run(wrap, bad):
        options = {"accumulate_grad_batches": 2, "callbacks": [Seed()]}
        first, second = (wrap(lightning_trainer(max_epochs=it, **options)) for it in (1, 2))
        fit(first, bad)
        first.save_checkpoint(path := tmp_path / "first.ckpt")
        return fit(second, bad, ckpt_path=path), second.callback_metrics.get("skipped_batches")

    assert run(relight.lightning.skip_faults, [2]) == (run(lambda it: it, [])[0], 2)


def test_lightning_stops_a_broken_run():
    trainer = relight.lightning.skip_faults(lightning_trainer(), max_in_a_row=1)
    trainer = pickle.loads(pickle.dumps(trainer))
    with pytest.raises(relight.Error, match="step 2 .* max_in_a_row=1"):
        fit(trainer, [1, 2])
    assert trainer.global_step == 1


def test_wrong_uses_are_refused(tmp_path):
    pairs = (
        (relight.transformers.skip_faults, hugging_face(tmp_path, rows(1))),
        (relight.lightning.skip_faults, lightning_trainer()),
    )
    for skip_faults, trainer in pairs:
        pytest.raises(TypeError, skip_faults, object())
        pytest.raises(ValueError, skip_faults, trainer, max_skips=-1)
        pytest.raises(relight.Error, skip_faults, skip_faults(trainer))


@pytest.fixture
def no_garbage_collection():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("bad", [[], [0], [1]], ids=["none", "first", "later"])
@pytest.mark.parametrize("kind", ["hugging-face", "lightning"])
def test_a_run_that_stops_within_an_epoch_leaves_no_workers(
    tmp_path, no_garbage_collection, kind, bad
):
    before = set(multiprocessing.active_children())
    if kind == "lightning":
        trainer = relight.lightning.skip_faults(lightning_trainer(max_steps=2))
        trainer.fit(Module(), torch.utils.data.DataLoader(rows(9, bad), ROWS, num_workers=2))
    else:
        trainer = hugging_face(tmp_path, rows(9, bad), max_steps=2, dataloader_num_workers=2)
        relight.transformers.skip_faults(trainer).train()
    assert set(multiprocessing.active_children()) <= before
