"""``embed`` gives a classifier's head input, and an encoder's output."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import imbtrain as it
from imbtrain.heads import tensors_in
from tests.samplers.cases import ROWS, X, Y

pytestmark = pytest.mark.filterwarnings("ignore:The last layer")


def embedded(model, batches=None, **options):
    return it.embed(model, batches or DataLoader(ROWS, 200), **options).tensors[0]


def body(width=8):
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, width))


@pytest.mark.parametrize("width", [4, 8])
@pytest.mark.parametrize("last", [nn.ReLU, nn.LazyBatchNorm1d, lambda: nn.AdaptiveAvgPool1d(2)])
def test_an_encoder_gives_its_output(last, width):
    torch.manual_seed(0)
    encoder = nn.Sequential(body(width), last())
    encoder(X)
    assert_close(embedded(encoder), encoder.eval()(X))


def test_a_last_linear_layer_is_a_head_only_if_it_scores_the_classes():
    encoder = body()
    with pytest.warns(UserWarning, match="The last layer, '2'"):
        assert_close(embedded(encoder), encoder(X))
    assert_close(embedded(encoder, head=False), encoder(X))
    assert_close(embedded(encoder, head="2"), encoder[:2](X))
    for last in (nn.Identity(), nn.LogSoftmax(1), nn.Softmax(1), nn.Hardtanh(0, 0.1)):
        assert_close(embedded(nn.Sequential(encoder, nn.Linear(8, 3), last)), encoder(X))
    pretrained = it.MLP(6, 1000)  # a head for other classes
    assert_close(embedded(pretrained), pretrained.encoder(X))


@pytest.mark.parametrize(
    "finish",
    [lambda z: z - 3, lambda z: z[range(len(z)), 1], lambda z: {"z": z}, lambda z: (z, None)],
)
def test_whatever_follows_a_head_or_holds_an_output(finish):
    def forward(model, batch):
        return finish(model(batch[0]))

    classifier, encoder = body(3), body(64)
    assert_close(embedded(classifier, forward=forward), classifier[:2](X))
    assert_close(embedded(encoder, forward=forward), tensors_in(finish(encoder(X)))[0])


def test_hugging_face_encoders_and_classifiers():
    import transformers as hf

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    images = [{"pixel_values": torch.randn(4, 3, 8, 8), "labels": Y[:4]}]
    dino = hf.Dinov2Model(hf.Dinov2Config(image_size=8, patch_size=4, **sizes)).eval()
    assert_close(embedded(dino, images), dino(images[0]["pixel_values"]).pooler_output)

    ids, config = (
        torch.randint(9, (4, 5)),
        hf.BertConfig(vocab_size=9, intermediate_size=8, **sizes),
    )
    texts, bert = [(ids, Y[:4])], hf.BertForSequenceClassification(config).eval()
    assert_close(embedded(bert, texts), bert.bert(ids).pooler_output)

    def mean_pooled(model, batch):
        return model(batch[0]).last_hidden_state.mean(1)

    assert_close(embedded(bert.bert, texts, forward=mean_pooled), mean_pooled(bert.bert, [ids]))
    with pytest.raises(ValueError, match="Pass forward="):
        embedded(hf.BertModel(config, add_pooling_layer=False), texts)


def test_any_sampler_that_reorders_the_rows_is_refused():
    class Own:
        def __iter__(self):
            return iter(torch.randperm(len(ROWS)).tolist())

    with pytest.raises(ValueError, match="draws through Own"):
        it.embed(body(3), DataLoader(ROWS, 64, sampler=Own()))
