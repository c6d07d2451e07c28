import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

from moe_integrations.huggingface import from_pretrained
from tests.huggingface.models import assert_same, batch, continued, tiny
from tests.lightning.modules import trainer_for
from tests.ranks import run_ranks


class FineTuning(pl.LightningModule):
    def __init__(self, load):
        super().__init__()
        self.load, self.model, self.texts = load, None, []

    def configure_model(self):
        if self.model is None:
            self.model = self.load().train()

    def training_step(self, rows):
        return self.model(**batch(rows), output_router_logits=True).loss

    def validation_step(self, row):
        self.texts.append(continued(self.model, row, 2 + row))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.5)


def fit(module, ranks, training, validation):
    trainer = trainer_for(ranks, max_epochs=1, accumulate_grad_batches=1, num_sanity_val_steps=0)
    training = [torch.tensor(rows) for rows in training]
    trainer.fit(module, *(DataLoader(data, None) for data in (training, validation)))
    return trainer


def fit_on_ranks(rank, folder):
    module = FineTuning(lambda: from_pretrained(folder / "before"))
    trainer = fit(module, 2, [[[0, 1, 2]], [[3], [0, 2]]][rank], [[0], [1, 2]][rank])
    trainer.save_checkpoint(folder / "last.ckpt")
    module.model.save_pretrained(folder / "after")
    return module.texts


def test_the_strategy_equals_stock_lightning_on_one_device(tmp_path):
    stock = tiny("mixtral", "eager", output_router_logits=False)
    stock.save_pretrained(tmp_path / "before")
    texts = run_ranks(2, fit_on_ranks, tmp_path)
    fit(module := FineTuning(lambda: stock), None, [[0, 1, 2, 3], [0, 2]], [0, 1, 2])
    assert texts[0] + texts[1] == module.texts
    assert_same(torch.load(tmp_path / "last.ckpt")["state_dict"], module.state_dict())
    assert_same(type(stock).from_pretrained(tmp_path / "after").state_dict(), stock.state_dict())
