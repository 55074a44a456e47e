"""Runs of Hugging Face's and Lightning's trainers on the tests' model."""

import lightning
import torch
import transformers
from lightning.pytorch.plugins.environments import LightningEnvironment
from training import DEVICE, IS_REAL, LOADING, ROWS, Model, digest


def hugging_face(folder, data, callbacks=(), **options):
    settings = {
        "per_device_train_batch_size": ROWS,
        "learning_rate": 0.01,
        "train_sampling_strategy": "sequential",
        "dataloader_num_workers": LOADING.get("num_workers", 0),
        "dataloader_pin_memory": IS_REAL,
        "fp16": IS_REAL,
        "use_cpu": not IS_REAL,
        "save_strategy": "no",
        "logging_steps": 1,
        "report_to": "none",
        "disable_tqdm": True,
    }
    arguments = transformers.TrainingArguments(str(folder), **settings | options)
    # The trainer cannot save a plain module that has a shared weight.
    model = Model(is_tied=False)
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[*callbacks])
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def hugging_face_digest(trainer):
    state = trainer.state
    parts = trainer.model, trainer.optimizer, trainer.lr_scheduler, trainer.accelerator.scaler
    return digest(parts, state.global_step)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Model()

    def training_step(self, batch):
        loss = self.model(**batch)["loss"]
        self.log("loss", loss, on_epoch=True, batch_size=ROWS)
        return loss

    def validation_step(self, batch):
        self.log("checked", self.model(**batch)["loss"], batch_size=ROWS)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.01)
        decay = torch.optim.lr_scheduler.ExponentialLR
        each_step = {"scheduler": decay(optimizer, 0.9), "interval": "step"}
        return [optimizer], [each_step, decay(optimizer, 0.5)]


def lightning_trainer(**options):
    settings = {
        "accelerator": DEVICE,
        "devices": 1,
        "precision": "16-mixed" if IS_REAL else 32,
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
        "plugins": [LightningEnvironment()],
    }
    return lightning.Trainer(**settings | options)


def lightning_digest(trainer):
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    metrics = [trainer.callback_metrics.get(name) for name in ("loss_epoch", "checked")]
    parts = trainer.lightning_module, trainer.optimizers, schedulers, scaler
    return digest(parts, trainer.global_step, metrics)
