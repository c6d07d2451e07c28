"""A user's --user-dir: a model with an `MoE` of its own, and experts for another of fairseq's."""

from fairseq.models import register_model, register_model_architecture
from fairseq.models.roberta import RobertaModel
from fairseq.models.transformer import TransformerModel

from moe_integrations import MoE
from moe_integrations.fairseq import register_moe

register_moe("transformer_align")
register_moe("lstm")


@register_model("own")
class OwnModel(TransformerModel):
    @staticmethod
    def add_args(parser):
        TransformerModel.add_args(parser)
        parser.add_argument("--balance", type=float)

    @classmethod
    def build_model(cls, args, task):
        model = super().build_model(args, task)
        model.decoder.layer_norm = MoE(16, 8, 4, balance_weight=args.balance)
        return model


@register_model("own_dense")
class OwnDenseModel(RobertaModel):
    """It has one flag under a name of ours, as a model with another library's MoE would."""

    @staticmethod
    def add_args(parser):
        RobertaModel.add_args(parser)
        parser.add_argument("--moe-expert-count", type=int)


for name in ("own", "own_dense"):
    register_model_architecture(name, name)(lambda args: None)
