"""OneBitAdam in Lightning's Trainer, on two ranks: python examples/lightning_trainer.py"""

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from compressed_optim import OneBitAdam
from compressed_optim.integrations.lightning import CompressedOptimCallback


class Mirror(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = nn.functional.mse_loss(self.layers(batch[0]), batch[1])
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> OneBitAdam:
        return OneBitAdam(self.parameters(), lr=1e-3)


lightning.seed_everything(0)
inputs = torch.randn(3200, 64)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy=DDPStrategy(init_sync=False),
    max_epochs=2,
    gradient_clip_val=1.0,
    default_root_dir="runs/lightning",
    callbacks=[CompressedOptimCallback()],
)
trainer.fit(Mirror(), DataLoader(TensorDataset(inputs, inputs.flip(1)), batch_size=32))
trainer.print(trainer.callback_metrics)
